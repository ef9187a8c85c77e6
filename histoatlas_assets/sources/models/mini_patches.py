"""Find and load a trained mini-patch classifier. Only loading imports torch."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import hash_file
from histoatlas_assets.sources.models.registry import read_card

if TYPE_CHECKING:
    from histoatlas_core.segmentation.networks.patch_classifier import PatchClassifier

MINI_PATCH_MODEL_FILE = "mini_patches.safetensors"


class MiniPatchModel(NamedTuple):
    path: Path
    identity: str
    """The hash of the weights file."""
    classes: tuple[str, ...]


def find_mini_patch_model(directory: Path) -> MiniPatchModel:
    path = directory / MINI_PATCH_MODEL_FILE
    if not path.is_file():
        raise InputError(f"There is no {path}. Name a directory written by `histoatlas train --model mini-patches`.")
    return MiniPatchModel(path, hash_file(path), tuple(read_card(path)["classes"]))


@lru_cache(maxsize=1)
def load_mini_patch_classifier(model: MiniPatchModel) -> PatchClassifier:
    from histoatlas_assets.sources.models.weights import load_patch_classifier

    return load_patch_classifier(model.path)
