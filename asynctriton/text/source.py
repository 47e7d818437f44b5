"""Finds a model's files, given a folder or an id on the Hugging Face hub."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from asynctriton.errors import InvalidArgumentError, NotFoundError, UnavailableError
from asynctriton.extras import needs_extra

# Read when huggingface_hub is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

with needs_extra("text"):
    import huggingface_hub
    from huggingface_hub import constants
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
    from tokenizers import Tokenizer

# Behind a slow mirror, this may be set to decades. Past 24 days, httpcore2 fails to connect.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 86_400)

type Source = str | os.PathLike[str]


def default_name(source: Source) -> str:
    """The last part of a hub id or of a folder's path."""
    return Path(os.path.abspath(source)).name  # noqa: PTH100 (resolve() would follow links)


def fetch(source: Source, patterns: Iterable[str]) -> Path:
    """The folder that holds a model. From the hub, only files that match a pattern are fetched."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise InvalidArgumentError(f"{folder} is a file: give the folder that holds the model")
    if not isinstance(source, str):
        raise NotFoundError(f"there is no folder {folder}")
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
    except HFValidationError:
        raise NotFoundError(f"there is no folder {source!r}, and that is no hub id") from None
    except RepositoryNotFoundError as error:
        raise NotFoundError(
            f"{source!r} is neither a folder nor a model on the hub that you may read"
        ) from error
    except OSError as error:
        raise UnavailableError(
            f"{source!r} is not a folder, and fetching it from the hub failed: {error}"
        ) from error


def read_json(path: Path, *, required: bool = True) -> Any:
    """A JSON file's content. A missing file reads as `{}` unless it is required."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        if required:
            raise NotFoundError(f"the model has no {path.name} in {path.parent}") from None
        return {}
    except ValueError as error:
        raise InvalidArgumentError(f"{path} is not valid JSON: {error}") from None


def read_tokenizer(folder: Path) -> Tokenizer:
    """The model's tokenizer, without the padding and truncation that its file may ask for."""
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise NotFoundError(f"the model has no {path.name} in {folder}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer
