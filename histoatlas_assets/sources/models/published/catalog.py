"""The catalogue of published models: their weight files, licences, resolutions and class mappings."""

from dataclasses import dataclass, field, replace

from histoatlas_assets.sources.models.extras import require_extra


@dataclass(frozen=True)
class PublishedModel:
    name: str
    task: str
    extra: str
    packages: tuple[str, ...]
    """The import names of the packages that the extra installs."""
    repository: str
    file: str
    licence: str
    mpp: float
    class_names: tuple[str, ...]
    """The HistoAtlas class for each model output, in order, excluding the background output of a nucleus model."""
    scores: dict[str, float] = field(default_factory=dict)
    """The scores that the authors report."""

    @property
    def file_name(self) -> str:
        return self.file.rpartition("/")[2]

    def check_installed(self) -> None:
        require_extra(f"The model {self.name}", self.extra, *self.packages, "huggingface_hub")


_HISTOPLUS_CLASSES = {
    "Cancer cell": "tumor",
    "Lymphocytes": "lymphocyte",
    "Fibroblasts": "fibroblast",
    "Plasmocytes": "plasmocyte",
    "Eosinophils": "eosinophil",
    "Neutrophils": "neutrophil",
    "Macrophages": "other",
    "Muscle Cell": "other",
    "Endothelial Cell": "other",
    "Red blood cell": "red_blood_cell",
    "Epithelial": "other",
    "Apoptotic Body": "apoptotic_body",
    "Mitotic Figures": "mitotic_figure",
    "Minor Stromal Cell": "other",
}

_HISTOPLUS = PublishedModel(
    name="histoplus",
    task="cells",
    extra="histoplus",
    packages=("lazyslide_models",),
    repository="Owkin-Bioptimus/histoplus",
    file="histoplus_cellvit_segmentor_40x.pt",
    licence="CC BY-NC-ND 4.0",
    mpp=0.25,
    class_names=tuple(_HISTOPLUS_CLASSES.values()),
    scores={
        "published/lymphocyte_f1": 0.69,
        "published/neutrophil_f1": 0.25,
        "published/mitotic_figure_f1": 0.19,
        "published/apoptotic_body_f1": 0.13,
    },
)
_HISTOPLUS_20X = replace(_HISTOPLUS, name="histoplus-20x", file="histoplus_cellvit_segmentor_20x.pt", mpp=0.5)
_HOVERNET = PublishedModel(
    name="hovernet",
    task="cells",
    extra="hovernet",
    packages=("monai", "skimage"),
    repository="MONAI/pathology_nuclei_segmentation_classification",
    file="models/model.pt",
    licence="Apache-2.0",
    mpp=0.25,
    class_names=("other", "lymphocyte", "tumor", "fibroblast"),  # other, inflammatory, epithelial, spindle
    scores={"published/detection_f1": 0.748},
)
_BCSS = PublishedModel(
    name="bcss",
    task="tissue",
    extra="bcss",
    packages=("monai",),
    repository="TIACentre/TIAToolbox_pretrained_weights",
    file="fcn_resnet50_unet-bcss.pth",
    licence="CC0",
    mpp=0.25,
    class_names=("tumor", "stroma", "tils", "necrosis", "other"),
)

PUBLISHED_MODELS = (_HISTOPLUS, _HISTOPLUS_20X, _HOVERNET, _BCSS)
MODELS_BY_FILE_NAME = {model.file_name: model for model in PUBLISHED_MODELS}
