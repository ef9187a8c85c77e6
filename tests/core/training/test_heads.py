from histoatlas_core.segmentation.networks.model_card import ModelCard
from histoatlas_core.training.heads import find_inaccurate_types


def test_type_is_inaccurate_only_if_it_was_scored_and_no_set_supports_it():
    scores = {"a/tumor_f1": 0.2, "b/tumor_f1": 0.7, "a/plasmocyte_f1": 0.2, "b/plasmocyte_f1": 0.3}
    card = ModelCard("cells", ("tumor", "plasmocyte", "neutrophil"), 0.5, None, scores=scores)
    assert find_inaccurate_types(card, 0.4) == ["plasmocyte"]
