import pytest

from histoatlas_assets.sources.models.registry import EMBEDDED_MODELS
from histoatlas_assets.sources.models.weights import build_segmenter, load_network
from histoatlas_assets.training.evaluation import score_sets
from histoatlas_assets.training.labelled_sets import read_set
from histoatlas_assets.training.recipe import read_recipe


def test_embedded_model_is_small_and_has_the_recipes_architecture():
    recipe = read_recipe()
    assert sum(path.stat().st_size for path in EMBEDDED_MODELS["compact"].iterdir()) < 10e6
    for task in ("tissue", "cells"):
        card, _ = load_network(EMBEDDED_MODELS["compact"] / f"{task}.safetensors")
        planned = getattr(recipe, task).build_model_card(task)
        assert (card.mpp, card.architecture) == (planned.mpp, planned.architecture)
        assert set(card.classes) <= set(planned.classes)


@pytest.mark.parametrize(("task", "floors"), [("cells", {"detection_f1": 0.75}), ("tissue", {"tumor_iou": 0.65})])
def test_embedded_model_reproduces_the_scores_on_its_card(shared_data, task, floors):
    card, network = load_network(EMBEDDED_MODELS["compact"] / f"{task}.safetensors")
    spec = getattr(read_recipe(), task).sets[0]
    training, held_out = read_set(shared_data, spec, card)
    assert not {example.patient for example in training} & {example.patient for example in held_out}
    name = spec.folder.rpartition("/")[2]
    scores = score_sets(build_segmenter(card, network), task, [(spec, held_out)])
    assert scores == pytest.approx({measure: card.scores[measure] for measure in scores}, abs=0.015)
    assert all(scores[f"{name}/{measure}"] > floor for measure, floor in floors.items())
