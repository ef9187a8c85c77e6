"""Evaluate the sensor and execute jobs of ``definitions.defs`` in this process."""

import dagster as dg

from histoatlas_assets.definitions import defs


def write_manifest(study, slide_count):
    """List the first ``slide_count`` slides of an imported study in its manifest."""
    rows = [f"s{index}.svs,imports/s{index}.csv,imports/mask.png,8\n" for index in range(slide_count)]
    (study / "slides.csv").write_text("slide,cells,tissue,tissue_mpp\n" + "".join(rows))


def evaluate_sensor(instance):
    context = dg.build_sensor_context(instance=instance, definitions=defs)
    return defs.resolve_sensor_def("new_slides").evaluate_tick(context)


def execute_job(instance, job_name, partition_key=None, asset_names=None, **options):
    return defs.resolve_job_def(job_name).execute_in_process(
        instance=instance,
        partition_key=partition_key,
        asset_selection=asset_names and [dg.AssetKey.from_coercible(name) for name in asset_names],
        raise_on_error=False,
        **options,
    )


def get_latest_materialization(instance, asset_name, partition_key=None):
    records_filter = dg.AssetRecordsFilter(dg.AssetKey(asset_name), asset_partitions=partition_key and [partition_key])
    return instance.fetch_materializations(records_filter, limit=1).records[0].asset_materialization
