"""Download and validate the models' weights before any slide is processed."""

from pkgutil import resolve_name

from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.incremental.definition import AssetDefinition, TaskState
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.sources.models.registry import ModelSpec
from histoatlas_assets.study.study import Study


def fetch_weights(study: Study) -> None:
    """Download any missing weights. Create the plan afterwards, since the weights are a fingerprint input."""
    study.tissue_model = study.tissue_model.fetch_weights()
    study.cell_model = study.cell_model.fetch_weights()


def validate_models(study: Study) -> None:
    """Raise InputError for a model that cannot be downloaded or loaded. A model with no pending task is not checked."""
    plan = Plan(study)
    study.tissue_model = _validate_model(study.tissue_model, tissue_mask, plan)
    study.cell_model = _validate_model(study.cell_model, cells, plan)


def _validate_model(model: ModelSpec, asset: AssetDefinition, plan: Plan) -> ModelSpec:
    validator = model.validator
    if not validator or (plan.study.only is not None and asset.name not in plan.study.only):
        return model
    tasks = [task for task in plan.list_tasks(asset) if task.is_pending and "weights" in task.inputs]
    if tasks:
        model = model.fetch_weights()
    # Loading takes seconds, so it is skipped unless a task will use the model.
    if any(task.is_runnable and (task.state is TaskState.stale or not task.blockers) for task in tasks):
        resolve_name(validator)(model.path)
    return model
