"""``histoatlas prune``."""

from pathlib import Path

from histoatlas_assets.assets.cleanup import delete_slide_results, list_removed_slide_keys
from histoatlas_assets.cli.terminal import console
from histoatlas_assets.orchestration.home import get_dagster_home
from histoatlas_assets.orchestration.orphaned_runs import clean_up_orphaned_runs
from histoatlas_assets.study.study import Study


def prune_study(root: Path, dry_run: bool) -> None:
    study = Study(root)
    study.validate_slides()
    keys = list_removed_slide_keys(study)
    directories = [study.store.paths.get_slide_paths(key).path for key in keys]
    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    size_mb = sum(path.stat().st_size for path in files) / 1e6
    if not dry_run:
        study.store.check_writable()
        delete_slide_results(study, keys)
        clean_up_orphaned_runs(study, get_dagster_home(study.root))
    for directory in directories:
        console.print(f"  {directory}")
    verb = "Would delete" if dry_run else "Deleted"
    console.print(f"{verb} the results of slides that were removed from the study: {len(keys)}, {size_mb:.1f} MB.")
