"""Resolve the model names in ``[models]`` to embedded, trained or published models. Only loading imports torch."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import hash_file
from histoatlas_assets.sources.models.published.catalog import PUBLISHED_MODELS, PublishedModel
from histoatlas_assets.sources.models.published.hub import download_weights, find_cached_weights, find_local_weights

if TYPE_CHECKING:
    from histoatlas_core.segmentation.interface import Segmenter

EMBEDDED_MODELS = {"compact": Path(__file__).parent / "compact"}
_TRAINED_MODULE = "histoatlas_assets.sources.models.weights"
_PUBLISHED_MODULE = "histoatlas_assets.sources.models.published.networks"


@dataclass(frozen=True)
class ModelSpec:
    """A model's metadata, and the means to load it."""

    name: str
    task: str
    classes: tuple[str, ...]
    identity: str
    """A fingerprint input that changes whenever the model's output would."""
    loader: str
    """The ``module:function`` that builds the ``Segmenter``. It takes ``weights``, or no argument if that is None."""
    weights: Path | None = None
    scores: dict[str, float] = field(default_factory=dict, compare=False)
    """The known validation scores, keyed by ``<set>/<class>_f1`` or ``<set>/<class>_iou``."""
    validator: str | None = None
    """The ``module:function`` that checks ``weights`` by loading them, if necessary. It raises InputError."""
    pending_download: PublishedModel | None = field(default=None, compare=False)
    """The published model, if its weights have not been downloaded yet."""

    @property
    def path(self) -> Path:
        if self.weights is None:
            raise InputError(f"The model {self.name!r} has no weights. Name a model that has a weights file.")
        return self.weights

    @property
    def is_native(self) -> bool:
        """Whether ``histoatlas train`` wrote the model."""
        return self.loader.startswith(_TRAINED_MODULE)

    def fetch_weights(self) -> ModelSpec:
        """Return a spec whose weights are local. This is the only method that downloads them."""
        if not self.pending_download:
            return self
        return _build_published_spec(self.pending_download, download_weights(self.pending_download))

    def load_segmenter(self) -> Segmenter[Any]:
        """Load the model, or return it from this process's cache. Raise InputError if its weights are not local."""
        if published := self.pending_download:
            raise InputError(
                f"The weights of {self.name} are not on this machine. "
                f"Run `hf download {published.repository} {published.file}` on it, "
                f"or put that file in a directory named {self.name} in the study."
            )
        return _load_cached_segmenter(self)


@lru_cache(maxsize=2)
def _load_cached_segmenter(model: ModelSpec) -> Segmenter[Any]:
    loader: Callable[..., Segmenter[Any]] = resolve_name(model.loader)
    return loader(model.weights) if model.weights else loader()


def read_card(path: Path) -> dict[str, Any]:
    """Return the model card in the header of a safetensors file."""
    try:
        with safe_open(path, framework="numpy") as file:
            return dict(json.loads((file.metadata() or {})["card"]))
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is corrupt, or was not written by `histoatlas train`: {error}") from error


def _build_trained_spec(name: str, task: str, directory: Path) -> ModelSpec:
    path = directory / f"{task}.safetensors"
    card = read_card(path)
    if card["task"] != task:
        raise InputError(f"{path} contains a {card['task']} model, not a {task} model.")
    kind = card.get("kind", "unet")
    if kind not in ("unet", "vit"):
        raise InputError(f"{path} contains a network of the unknown kind {kind!r}. Upgrade HistoAtlas.")
    return ModelSpec(
        name=name,
        task=task,
        classes=tuple(card["classes"]),
        identity=hash_file(path),
        loader=f"{_TRAINED_MODULE}:load_segmenter",
        weights=path,
        scores=card.get("scores", {}),
        validator=f"{_TRAINED_MODULE}:load_network" if kind == "vit" else None,
    )


def _build_published_spec(model: PublishedModel, path: Path | None) -> ModelSpec:
    return ModelSpec(
        name=model.name,
        task=model.task,
        classes=tuple(dict.fromkeys(model.class_names)),
        identity=f"{model.name} {hash_file(path) if path else 'absent'}",
        loader=f"{_PUBLISHED_MODULE}:load_segmenter",
        weights=path,
        scores=model.scores,
        validator=f"{_PUBLISHED_MODULE}:build_network",
        pending_download=None if path else model,
    )


_THRESHOLD = ModelSpec(
    "threshold", "cells", ("other",), "threshold-1", "histoatlas_core.segmentation.threshold:ThresholdSegmenter"
)


def _lookup_model(name: str, task: str, root: Path) -> ModelSpec | None:
    """Try in order: the threshold model, trained weights, a published model's name, a directory with its weights."""
    if (name, task) == (_THRESHOLD.name, _THRESHOLD.task):
        return _THRESHOLD
    directory = EMBEDDED_MODELS.get(name, root / name)
    if (directory / f"{task}.safetensors").is_file():
        return _build_trained_spec(name, task, directory)
    published = {model.name: model for model in PUBLISHED_MODELS if model.task == task}
    if model := published.get(name):
        return _build_published_spec(model, find_local_weights(model, directory) or find_cached_weights(model))
    for model in published.values():
        if path := find_local_weights(model, directory):
            return _build_published_spec(model, path)
    return None


def find_models(name: str, tasks: Sequence[str], root: Path, setting: str) -> list[ModelSpec]:
    """Return the models that ``name`` provides for any of ``tasks``. Raise InputError if there is none.

    ``name`` is a model name or a directory relative to ``root``. ``setting`` is the option or key that supplied it.
    """
    candidates = (_lookup_model(name, task, root) for task in tasks)
    if models := [model for model in candidates if model]:
        return models
    names = [*EMBEDDED_MODELS, *(model.name for model in (_THRESHOLD, *PUBLISHED_MODELS) if model.task in tasks)]
    file_names = [f"{task}.safetensors" for task in tasks]
    file_names += [model.file for model in PUBLISHED_MODELS if model.task in tasks]
    raise InputError(
        f"{setting}: there is no {' or '.join(tasks)} model named {name!r}, and none at {(root / name).absolute()}. "
        f"Name one of {', '.join(names)}, or a directory that contains one of {', '.join(file_names)}."
    )


def find_model(name: str, task: str, root: Path) -> ModelSpec:
    """Return the model that the setting ``[models] <task> = name`` selects in the study directory ``root``."""
    return find_models(name, [task], root, f"[models] {task}")[0]
