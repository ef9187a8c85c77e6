"""The dynamic partitions: slides and cancer types. The sets are separate, since their product is 216,000 keys for TCGA.

Other studies and projects can share the instance through ``DAGSTER_HOME``. Each study therefore records, beside the
instance, which keys it added and which it uses, and deletes only keys that it added and no study uses.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import dagster as dg

from histoatlas_assets.atomic_io import write_json
from histoatlas_assets.hashing import compute_fingerprint
from histoatlas_assets.incremental.definition import Scope
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.orchestration.home import get_default_home, get_state_directory
from histoatlas_assets.orchestration.instance import get_setup_lock

PARTITIONS = {
    Scope.slide: dg.DynamicPartitionsDefinition(name="slides"),
    Scope.cancer_type: dg.DynamicPartitionsDefinition(name="cancer_types"),
}


class _KeyOwnership(NamedTuple):
    added: frozenset[str] = frozenset()
    used: frozenset[str] = frozenset()


def _read_ownership(path: Path) -> _KeyOwnership:
    """Read a study's ownership file. A study without a readable one owns no key."""
    try:
        stored = json.loads(path.read_bytes())
        return _KeyOwnership(frozenset(stored["added"]), frozenset(stored["used"]))
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return _KeyOwnership()


def sync_partitions(
    instance: dg.DagsterInstance,
    study_root: Path,
    scope: Scope,
    keys: Collection[str],
    deferred_keys: Collection[str] = (),
) -> None:
    """Add ``keys`` other than ``deferred_keys``, and delete the study's former keys. No result is deleted."""
    name, home = str(PARTITIONS[scope].name), Path(instance.root_directory).resolve()
    is_default_home = home == get_default_home(study_root)
    study_id = "default" if is_default_home else compute_fingerprint(str(study_root))  # STUDY/.dagster moves with it
    path = get_state_directory(home) / "partitions" / name / f"{study_id}.json"
    with get_setup_lock(home):
        existing_keys = frozenset(instance.get_dynamic_partitions(name))
        stored_ownership = _read_ownership(path)
        # An instance in STUDY/.dagster that predates ownership files holds only that study's keys.
        added_keys = existing_keys if is_default_home and not path.parent.exists() else stored_ownership.added
        obsolete_keys = added_keys.difference(keys)
        if obsolete_keys:
            other_paths = set(path.parent.glob("*.json")) - {path}
            obsolete_keys = obsolete_keys.difference(*(_read_ownership(other).used for other in other_paths))
        for key in obsolete_keys & existing_keys:
            instance.delete_dynamic_partition(name, key)
        new_keys = [key for key in keys if key not in existing_keys and key not in deferred_keys]
        ownership = _KeyOwnership((added_keys - obsolete_keys).union(new_keys), frozenset(keys))
        if ownership != stored_ownership or not path.exists():
            write_json(path, {"added": sorted(ownership.added), "used": sorted(ownership.used)})
        if new_keys:
            instance.add_dynamic_partitions(name, new_keys)


def sync_cancer_type_partitions(instance: dg.DagsterInstance, plan: Plan) -> None:
    """Sync the cancer types of the stored cohort. Without one, as after a failure, the keys are left unchanged."""
    if plan.get_stored_record("cohort", ""):
        sync_partitions(instance, plan.study.root, Scope.cancer_type, plan.get_cancer_types())


def sync_study_partitions(instance: dg.DagsterInstance, plan: Plan) -> None:
    sync_partitions(instance, plan.study.root, Scope.slide, plan.study.slides)
    sync_cancer_type_partitions(instance, plan)
