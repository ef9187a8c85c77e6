"""The sources that assets read and none computes. They are the external assets of the lineage."""

from histoatlas_assets.incremental.definition import ExternalInput


def _declare_table(kind: str, description: str) -> ExternalInput:
    return ExternalInput(f"{kind}_table", f"[tables] {kind}: {description}", frozenset({"csv"}))


def _declare_weights(name: str, description: str, model_setting: str | None = None) -> ExternalInput:
    return ExternalInput(name, description, frozenset({"pytorch"}), model_setting=model_setting)


SLIDE_FILES = ExternalInput("slide_files", "The whole-slide images and their manifest.", frozenset({"file"}))
IMPORTED_SEGMENTATIONS = ExternalInput(
    "imported_segmentations", "The cells, tissue masks and regions that the manifest names.", frozenset({"file"})
)
PATCH_FILES = ExternalInput("patch_files", "[transport] patches: labelled image patches.", frozenset({"file"}))
SAVED_CLASSIFIER = ExternalInput(
    "saved_classifier", "[classifier] saved: a classifier that another study trained.", frozenset({"file"})
)

TISSUE_WEIGHTS = _declare_weights("tissue_weights", "[models] tissue: the tissue segmentation model.", "tissue")
CELL_WEIGHTS = _declare_weights("cell_weights", "[models] cells: the nucleus segmentation model.", "cells")
MINI_PATCH_WEIGHTS = _declare_weights("mini_patch_weights", "[landscape] model: the optional mini-patch classifier.")

CLINICAL_TABLE = _declare_table("clinical", "survival, covariates and labels for each patient.")
PURITY_TABLE = _declare_table("purity", "tumour purity for each patient.")
FEATURES_TABLE = _declare_table("features", "precomputed features for each patient.")
EXPRESSION_TABLE = _declare_table("expression", "gene expression for each patient.")
MUTATIONS_TABLE = _declare_table("mutations", "the mutated genes of each patient.")
CONTINUOUS_TABLE = _declare_table("continuous", "numeric targets for each patient.")
CATEGORICAL_TABLE = _declare_table("categorical", "categorical targets for each patient.")
GENE_SETS_TABLE = _declare_table("gene_sets", "named sets of genes.")
