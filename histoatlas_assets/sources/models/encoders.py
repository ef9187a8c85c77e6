"""Load pretrained encoders from the Hugging Face Hub or a directory, and save a copy beside a trained model."""

import json
import shutil
from pathlib import Path

import torch

from histoatlas_assets.atomic_io import write_atomically, write_json
from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import compute_fingerprint, hash_file
from histoatlas_assets.sources.models.extras import require_extra
from histoatlas_core.segmentation.networks.adapters import merge_adapters
from histoatlas_core.segmentation.networks.encoder import Encoder
from histoatlas_core.segmentation.networks.model_card import EncoderCard
from histoatlas_core.segmentation.networks.unet import select_device

PHIKON = "owkin/phikon"
_PREPROCESSOR_FILE_NAME = "preprocessor_config.json"
_IMAGENET_NORMALIZATION = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def load_encoder(name: str) -> Encoder:
    """Load a directory or Hub repository in the ``transformers`` format. Remote code is never executed."""
    require_extra("A model with an encoder", "encoders", "transformers")
    from transformers import AutoModel
    from transformers.utils import logging
    from transformers.utils.hub import cached_file

    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        body, loading_info = AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        config_path = cached_file(name, _PREPROCESSOR_FILE_NAME, _raise_exceptions_for_missing_entries=False)
        normalization = _IMAGENET_NORMALIZATION | (json.loads(Path(config_path).read_bytes()) if config_path else {})
    except Exception as error:  # transformers propagates the exceptions of its HTTP client and of every file parser
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        source = "its directory" if Path(name).is_dir() else "the Hub, and no directory has that name"
        raise InputError(
            f"The encoder {name} could not be loaded from {source}: {cause}. Check the name and the network (a gated "
            "model needs `hf auth login`), or name a directory with its config.json and model.safetensors."
        ) from error
    if body.main_input_name != "pixel_values":
        raise InputError(f"{name} is not an image encoder. Name a vision model, such as {PHIKON}.")
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler")):
        raise InputError(f"The encoder {name} lacks weights, such as {missing[0]}. Download it again.")
    return Encoder(body, normalization["image_mean"], normalization["image_std"]).to(select_device())


def _get_encoder_directory(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.stem}-encoder")


def _hash_directory(directory: Path) -> str:
    return compute_fingerprint([hash_file(path) for path in sorted(directory.glob("[!.]*")) if path.is_file()])


def save_encoder(model_path: Path, name: str, encoder: Encoder) -> EncoderCard:
    """Save the encoder beside ``model_path``, so that the model works offline and is unaffected by Hub updates."""
    with write_atomically(_get_encoder_directory(model_path)) as temporary_directory:
        encoder.body.save_pretrained(temporary_directory)
        normalization = {"image_mean": encoder.mean.flatten().tolist(), "image_std": encoder.std.flatten().tolist()}
        write_json(temporary_directory / _PREPROCESSOR_FILE_NAME, normalization)
        for weights_path in temporary_directory.glob("*.safetensors"):  # safetensors creates files with mode 0600
            shutil.copymode(temporary_directory / _PREPROCESSOR_FILE_NAME, weights_path)
    return EncoderCard(name, _hash_directory(_get_encoder_directory(model_path)))


def load_saved_encoder(model_path: Path, card: EncoderCard) -> Encoder:
    """Load the encoder saved beside ``model_path``. Raise InputError if its hash differs from ``card.digest``."""
    directory = _get_encoder_directory(model_path)
    if _hash_directory(directory) != card.digest:
        raise InputError(
            f"{directory} is missing, or differs from the encoder that {model_path.name} was trained with. "
            "Copy the whole model directory again."
        )
    return load_encoder(str(directory))


def load_adapted_encoder(model_path: Path, card: EncoderCard, adapters: dict[str, torch.Tensor]) -> Encoder:
    """Load the published encoder that ``card`` names, and merge the model's adapters into it."""
    encoder = load_encoder(card.name)
    try:
        merge_adapters(encoder, adapters)
    except KeyError as error:
        raise InputError(
            f"The encoder {card.name} does not have the weights that {model_path} was trained on. Download it again."
        ) from error
    return encoder
