"""Reuse a slide's results after the slide is renamed, or between a dry run and a full run."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

from histoatlas_assets.incremental.corruption import has_corruption_record
from histoatlas_assets.incremental.definition import AssetOutput
from histoatlas_assets.results.store import ResultStore
from histoatlas_assets.study.study import Study

_removed_slide_keys: WeakKeyDictionary[Study, dict[str, dict[str, str]]] = WeakKeyDictionary()
"""The keys of the slides that were removed from each study, by asset name and fingerprint."""


def reuse_output(
    study: Study, asset_name: str, key: str, fingerprint: str, staging_directory: Path
) -> AssetOutput | None:
    """Link an intact stored result with the same fingerprint into ``staging_directory``, if there is one."""
    for store, source_key in _iter_reuse_candidates(study, asset_name, key, fingerprint):
        record = store.read_record(asset_name, source_key)
        if not record or record.fingerprint != fingerprint:
            continue
        if store.find_output_damage(record) or has_corruption_record(store, source_key):
            continue
        outputs = [output.replace(source_key, key) for output in record.outputs]
        for source_output, output in zip(record.outputs, outputs, strict=True):
            source, target = store.directory / source_output, staging_directory / output
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, copy_function=_link_or_copy)
            else:
                _link_or_copy(str(source), str(target))
        if store.read_record(asset_name, source_key) == record:
            return AssetOutput(outputs, record.measures, record.data_version)
        # Another process replaced the source while it was being linked.
        shutil.rmtree(staging_directory)
        staging_directory.mkdir()
    return None


def _iter_reuse_candidates(
    study: Study, asset_name: str, key: str, fingerprint: str
) -> Iterator[tuple[ResultStore, str]]:
    yield ResultStore(study.get_results_directory(not study.dry_run)), key
    keys_by_asset = _removed_slide_keys.setdefault(study, {})
    if asset_name not in keys_by_asset:
        removed_keys = study.store.list_partition_keys(asset_name) - study.slides.keys()
        records = {removed_key: study.store.read_record(asset_name, removed_key) for removed_key in removed_keys}
        keys_by_asset[asset_name] = {record.fingerprint: old_key for old_key, record in records.items() if record}
    if source_key := keys_by_asset[asset_name].get(fingerprint):
        yield study.store, source_key


def _link_or_copy(source: str, target: str) -> None:
    """Create a hard link if possible. Result files are replaced and never edited, so they can be shared."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
