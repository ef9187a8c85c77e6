"""Find a published model's weights in a directory or the Hugging Face cache, or download them from the Hub."""

import re
from importlib.util import find_spec
from pathlib import Path

from histoatlas_assets.errors import InputError
from histoatlas_assets.hashing import hash_file
from histoatlas_assets.sources.models.published.catalog import PublishedModel


def find_local_weights(model: PublishedModel, search_path: Path) -> Path | None:
    """Return the weight file under its published name, or None.

    ``search_path`` can be the file, its directory, or a copy of its repository.
    """
    paths = search_path, search_path / model.file_name, search_path / model.file
    return next((path for path in paths if path.name == model.file_name and path.is_file()), None)


def find_cached_weights(model: PublishedModel) -> Path | None:
    """Return the cached weight file, or None. The Hub is not queried, so upstream updates do not change results."""
    if not find_spec("huggingface_hub"):
        return None
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(model.repository, model.file)
    return Path(cached) if isinstance(cached, str) else None


def download_weights(model: PublishedModel) -> Path:
    """Download the weight file into the Hugging Face cache, verify its checksum and return its path."""
    model.check_installed()
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    page = f"https://huggingface.co/{model.repository}"
    manual_advice = f"put {model.file} in a directory of the study, and name that directory in [models] {model.task}."
    try:
        path = Path(hf_hub_download(model.repository, model.file))
    except GatedRepoError:
        raise InputError(
            f"The weights of {model.name} ({model.licence}) are gated. Ask for access at {page}, "
            f"then run `hf auth login` or set HF_TOKEN. Or {manual_advice}"
        ) from None
    # the client propagates the exceptions of its HTTP library, which differs between versions
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(
            f"The weights of {model.name} could not be fetched from {page}: {cause}. "
            f"Try again online, or {manual_advice}"
        ) from error
    # The client verifies only the size, but names a large file's blob after the SHA-256 that the Hub reported.
    expected_sha256 = path.readlink().name if path.is_symlink() else ""
    if re.fullmatch("[0-9a-f]{64}", expected_sha256) and not expected_sha256.startswith(hash_file(path)):
        path.resolve().unlink()
        path.unlink()
        raise InputError(f"The weights of {model.name} failed the SHA-256 check and were deleted. Run again.")
    return path
