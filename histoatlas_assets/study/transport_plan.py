"""Resolve the ``[transport]`` settings to the study's patches, classes and feature columns."""

import hashlib
import re
from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import polars as pl

from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import compute_fingerprint, hash_file
from histoatlas_assets.sources.patches import PatchDataset
from histoatlas_assets.sources.tables.parsing.column_names import format_names
from histoatlas_assets.study.labels import (
    BinaryClasses,
    resolve_binary_classes,
    resolve_clinical_classes,
    validate_cancer_type,
)
from histoatlas_assets.study.rule_registry import RuleRegistry
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_assets.study.settings.transport import TransportSettings
from histoatlas_core.features import HISTOMICS
from histoatlas_core.features.landscape import LANDSCAPE
from histoatlas_core.features.nuclear import NUCLEAR
from histoatlas_core.features.structural.definitions import BASELINES, FIELD_BLOCKS, FIELD_COLUMNS

if TYPE_CHECKING:
    from histoatlas_assets.study.study import Study

_ERROR_PREFIX = f"{SETTINGS_FILE}: [transport]"
_DRY_RUN_PATCHES = 10
_COHORT_FITTED_FEATURE = re.compile(r"_(bin\d+|entropy)$")
"""Nuclear features whose bin edges were fitted on the whole cohort, which would leak the test patients."""


class TransportPlan:
    """Each property is computed on first access, and raises InputError if the settings do not match the study."""

    def __init__(self, study: Study, settings: TransportSettings) -> None:
        self._study, self.settings = study, settings

    @cached_property
    def patches(self) -> PatchDataset | None:
        if not self.settings.patches:
            return None
        return PatchDataset(self._study.root / self.settings.patches, self.settings.label)

    @cached_property
    def classes(self) -> BinaryClasses:
        label, positive, negative = self.settings.label, self.settings.positive, self.settings.negative
        if self.patches:
            values = self.patches.rows["label"].alias(label)
            return resolve_binary_classes(values, str(self.patches.source), positive, negative, "[transport]")
        return resolve_clinical_classes(self._study, label, positive, negative, "[transport]")

    @cached_property
    def selected_patches(self) -> pl.DataFrame:
        """The patches of the two classes, with their ``row`` in the table. Path hashes select them under a limit."""
        assert self.patches
        rows = self.patches.rows.with_row_index("row")
        rows = rows.with_columns(label=self.classes.encode_labels(rows["label"])).drop_nulls("label")
        max_count = _DRY_RUN_PATCHES if self._study.dry_run else self.settings.patches_per_class
        if max_count:
            path_hashes = pl.Series([hashlib.sha256(name.encode()).hexdigest() for name in rows["sample"]])
            is_selected = pl.col("path_hash").rank().over("slide", "label") <= max_count
            rows = rows.with_columns(path_hash=path_hashes).filter(is_selected).drop("path_hash")
        return rows

    @cached_property
    def patch_fingerprint(self) -> str | None:
        """The fingerprint of the selected image files."""
        if not self.patches:
            return None
        try:
            hashes = {name: hash_file(self.patches.directory / name) for name in self.selected_patches["sample"]}
        except OSError as error:
            raise InputError(
                f"{self.patches.source} lists {error.filename}, which cannot be read ({error.strerror}). "
                f"Enter its path relative to {self.patches.directory}, or remove its row."
            ) from error
        return compute_fingerprint(hashes)

    @cached_property
    def patch_columns(self) -> pl.DataFrame | None:
        """The patch table's extra columns that a block uses, for the selected patches."""
        if not self.patches:
            return None
        used_names = {column for columns in self.blocks.values() for column in columns} - set(FIELD_COLUMNS)
        columns = [
            self.patches.parse_numeric_column(column)
            for column in self.patches.extra_columns
            if column.name in used_names
        ]
        return self.patches.rows.select("sample", *columns)[self.selected_patches["row"]]

    def _get_available_blocks(self) -> Mapping[str, Collection[str]]:
        if self.patches:
            return FIELD_BLOCKS
        study = self._study
        families: dict[str, Collection[str]] = {
            "histomics": [feature.name for feature in HISTOMICS],
            "landscape": [feature.name for feature in LANDSCAPE],
            "nuclear": [feature.name for feature in NUCLEAR if not _COHORT_FITTED_FEATURE.search(feature.name)],
        }
        measured_families = study.settings.features.families if study.slides else ()
        available_blocks = {name: columns for name, columns in families.items() if name in measured_families}
        if precomputed := study.tables.load_features():
            available_blocks["ready_made"] = precomputed.values.columns[1:]
        return available_blocks | (FIELD_BLOCKS if "structural" in measured_families else {})

    @cached_property
    def blocks(self) -> dict[str, list[str]]:
        """The columns of each reported block: the tested and user-defined blocks, and the available baselines."""
        settings, available_blocks = self.settings, dict(self._get_available_blocks())
        all_columns = [column for columns in available_blocks.values() for column in columns]
        all_columns = list(dict.fromkeys(all_columns + (self.patches.extra_columns.columns if self.patches else [])))
        for name, pattern in settings.blocks.items():
            available_blocks[name] = [column for column in all_columns if re.search(pattern, column)]
            if not available_blocks[name]:
                raise InputError(
                    f"{_ERROR_PREFIX} blocks.{name} = {pattern!r} matches no feature among {format_names(all_columns)}."
                )
        if missing := [name for name in settings.required_blocks if name not in available_blocks]:
            family = "structural" if missing[0] in FIELD_BLOCKS else missing[0]
            requirement = (
                "[tables] features" if family == "ready_made" else f"slides, and {family!r} in [features] families"
            )
            raise InputError(
                f"{_ERROR_PREFIX} uses the block {missing[0]!r}, which needs {requirement}. Add that, or choose "
                f"`block` and `baseline` from {format_names(available_blocks, 12)}."
            )
        for base, added in ((settings.baseline, settings.block), (settings.strong_baseline, settings.strong_block)):
            if not added:
                continue
            base_columns = {column for name in base for column in available_blocks[name]}
            if base_columns.issuperset(column for name in added for column in available_blocks[name]):
                raise InputError(
                    f"{_ERROR_PREFIX} adds {format_names(added)} to {format_names(base)}, which already contains "
                    "all its columns. Change one of them."
                )
        standalone_names = (
            *settings.baseline,
            *settings.block,
            *settings.blocks,
            *(name for name in BASELINES if name in available_blocks),
        )
        return {
            name: list(available_blocks[name]) for name in dict.fromkeys((*standalone_names, *settings.required_blocks))
        }


@lru_cache(maxsize=1)
def get_transport_plan(study: Study) -> TransportPlan:
    assert study.settings.transport
    return TransportPlan(study, study.settings.transport)


def validate_transport(study: Study) -> None:
    if study.settings.transport:
        plan = get_transport_plan(study)
        _ = plan.classes, plan.blocks, plan.patch_fingerprint, plan.patch_columns, RuleRegistry(study.root)
        for name in plan.settings.cancer_types:
            validate_cancer_type(study, name, "[transport] cancer_types")
