"""A training recipe: the networks, the labelled sets, and what each set's labels mean."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from histoatlas_assets.errors import InputError
from histoatlas_assets.strict_toml import StrictModel, read_toml
from histoatlas_assets.training.label_mapping import CLASSES_BY_TASK
from histoatlas_core.labels import LATTICE_UM, Proportion
from histoatlas_core.segmentation.networks.model_card import ModelCard, Task
from histoatlas_core.segmentation.networks.unet import Architecture
from histoatlas_core.segmentation.networks.vit import WINDOW_PX


class LabelledSet(StrictModel):
    folder: str
    weight: NonNegativeFloat = 0
    """Its share of the training examples. A set with none is held out whole."""
    labels: dict[str, list[str]] = Field(default_factory=dict)
    """From the set's own class names, nucleus types or mask codes to the classes that they allow."""
    relabel: str | None = None
    """A table of ``file`` and ``model_label`` that overrides the index's class."""
    strata: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Relative weights of the index's classes; 1 where not given."""
    hold_out: list[str] | None = None
    """Patients to validate on; by default about one in six, chosen by a hash of the id."""
    most_scored: PositiveInt | None = None
    """Score no more of the held-out images than this, evenly spaced."""
    complete: bool = True
    """False where only some nuclei are labelled."""
    minimum_shares: dict[str, dict[str, Proportion]] = Field(default_factory=dict)
    """For images with one label: from that label to a lower bound on the share of each named class."""
    use_outlines: bool = True
    """If false, the set's nuclei train centres and types only."""
    optional: bool = False
    """If true, the set is skipped when its directory is absent."""

    @property
    def name(self) -> str:
        return Path(self.folder).name


class TeacherRecipe(StrictModel):
    """The keys in which a teacher differs from the network that it is distilled into."""

    widths: tuple[PositiveInt, ...]
    depths: tuple[int, ...] = ()
    output_level: int
    batch_size: PositiveInt
    steps: PositiveInt
    learning_rate: PositiveFloat
    encoder: str | None = None
    adapter_rank: PositiveInt | None = None


class NetworkRecipe(StrictModel):
    classes: tuple[str, ...]
    mpp: PositiveFloat
    widths: tuple[PositiveInt, ...]
    depths: tuple[int, ...] = ()
    output_level: int
    crop_px: PositiveInt
    batch_size: PositiveInt
    steps: PositiveInt
    learning_rate: PositiveFloat
    start_from: str | None = None
    """An embedded model's name or a model folder, of the same shape and scale, whose weights training starts from."""
    encoder: str | None = None
    """For tissue: a vision transformer, on the Hub or in a folder. The widths are then those of its decoder."""
    train_encoder: bool | None = None
    """By default, only with CUDA."""
    frozen_crops: PositiveInt = 1600
    """With a frozen encoder, how many augmented crops are drawn, encoded once and learned from."""
    sets: list[LabelledSet]
    unseen: list[LabelledSet] = Field(default_factory=list)
    """For ``histoatlas evaluate`` alone. Training neither reads them nor chooses its weights by them."""
    adapter_rank: PositiveInt | None = None
    """Tune the encoder through low-rank adapters, and store those instead of a copy of the encoder."""
    class_weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    """The weight of each class in the loss; 1 where not given."""
    synthetic_weight: NonNegativeFloat = 0
    """The weight, beside the sets', of the synthetic sections that ``histoatlas demo`` generates."""
    validation_steps: PositiveInt = 1000
    out_of_domain_quantile: Proportion | None = None
    """For a tissue U-Net: abstain above this quantile of the held-out tissue's novelty. By default, never abstain."""
    min_type_f1: Proportion = 0
    """For nuclei: a type whose held-out F1 is below this in every set is not declared."""
    cuda_graph: bool = False
    """With a CUDA device: replay each step as one graph."""
    teacher: TeacherRecipe | None = None

    def build_teacher_recipe(self) -> Self | None:
        if not self.teacher:
            return None
        return self.model_copy(
            update={**self.teacher.model_dump(), "start_from": None, "teacher": None, "out_of_domain_quantile": None}
        )

    def build_model_card(self, task: Task) -> ModelCard:
        architecture = Architecture(self.widths, self.depths, self.output_level)
        return ModelCard(task, self.classes, self.mpp, architecture, kind="vit" if self.encoder else "unet")


def _validate_network(task: Task, network: NetworkRecipe) -> None:
    bounded = (name for spec in network.sets for shares in spec.minimum_shares.values() for name in shares)
    if unknown := {*network.classes, *network.class_weights, *bounded} - set(CLASSES_BY_TASK[task]):
        raise ValueError(f"unknown classes {sorted(unknown)}; choose from {', '.join(CLASSES_BY_TASK[task])}")
    architecture = network.build_model_card(task).architecture
    if network.encoder:
        shape = (task, len(network.widths), network.output_level, network.crop_px)
        if shape != ("tissue", 3, 1, WINDOW_PX) or network.mpp not in (0.25, 0.5, 1, 2):
            raise ValueError(
                f"an encoder is for tissue, with 3 widths, output_level = 1, crop_px = {WINDOW_PX}, "
                "and an mpp of 0.25, 0.5, 1 or 2"
            )
    elif network.adapter_rank:
        raise ValueError(f"{task}.adapter_rank = {network.adapter_rank} requires an encoder")
    elif network.crop_px % architecture.alignment_px:
        raise ValueError(f"{task}.crop_px = {network.crop_px} must be a multiple of {architecture.alignment_px}")
    elif task == "tissue" and network.mpp * architecture.output_stride != LATTICE_UM:
        raise ValueError(f"tissue.mpp times the output stride must be {LATTICE_UM:g} µm, the masks' pixel size")


class Recipe(StrictModel):
    seed: int = 0
    tissue: NetworkRecipe | None = None
    cells: NetworkRecipe | None = None

    @model_validator(mode="after")
    def _check_classes_and_scale(self) -> Self:
        for task, network in self.select_networks(None):
            _validate_network(task, network)
            if teacher := network.build_teacher_recipe():
                _validate_network(task, teacher)
        return self

    def select_networks(self, only: str | None) -> list[tuple[Task, NetworkRecipe]]:
        both: list[tuple[Task, NetworkRecipe | None]] = [("cells", self.cells), ("tissue", self.tissue)]
        if not (found := [(task, network) for task, network in both if network and only in (None, task)]):
            raise InputError(f"The recipe has no [{only or 'tissue] or [cells'}] section. Add one.")
        return found


class PatchRecipe(StrictModel):
    """For the mini-patch classifier. Every patient of every set is cross-validated."""

    seed: int = 0
    per_class: PositiveInt = 10_000
    input_px: PositiveInt = 224
    sets: list[LabelledSet]


def read_recipe(path: Path | None = None) -> Recipe:
    return read_toml(path or Path(__file__).with_name("compact.toml"), Recipe)
