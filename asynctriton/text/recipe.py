"""What an embedding model's files call for, as sentence-transformers reads them."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from asynctriton.errors import (
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
    check_number,
)
from asynctriton.text.pooling import POOLINGS, Dense, Layer, normalize
from asynctriton.text.source import Source, fetch, read_json

_SETTINGS = ["modules.json", "*config*.json", "*_Dense/*.safetensors"]
_GRAPHS = ["onnx/model.onnx", "model.onnx"]
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# Older files have a flag for each pooling. Several are concatenated, in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Recipe:
    """The steps from a text to its vector. The keywords override the model's files."""

    def __init__(
        self,
        source: Source,
        file: str | None,
        pooling: str | None,
        max_tokens: int | None,
        prompt: str | None,
    ) -> None:
        self._arguments = source, file, pooling, max_tokens, prompt
        graphs = [file] if file else _GRAPHS
        folder = fetch(source, [*_SETTINGS, "tokenizer.json", *(f"{each}*" for each in graphs)])
        self.folder = folder = folder.absolute()
        self.graph = _first_file(source, folder, graphs)
        with_weights = self.graph.parent.glob(f"{self.graph.name}*")
        self.graph_bytes = sum(each.stat().st_size for each in with_weights)
        config = read_json(folder / "config.json", required=False)
        settings = folder if pooling else _find_settings(source, folder, config)

        self.poolings: list[str] = []
        """Empty if nothing says: then the graph's own pooled output is used, or else the mean."""
        self.pools_prompt = True
        self.layers: list[Layer] = []
        self._read_modules(settings)
        if pooling:
            self.poolings = [pooling]
        if unknown := [each for each in self.poolings if each not in POOLINGS]:
            raise InvalidArgumentError(
                f"expected a pooling in {list(POOLINGS)}, got {unknown[0]!r}"
            )

        transformer = read_json(settings / "sentence_bert_config.json", required=False)
        tokenizer = read_json(folder / "tokenizer_config.json", required=False)
        self.lower_case: bool = transformer.get("do_lower_case", False)
        self.truncation_side = tokenizer.get("truncation_side", "right")
        self.max_tokens = _token_limit(max_tokens, transformer, tokenizer, config)

        overall = read_json(settings / "config_sentence_transformers.json", required=False)
        default = (overall.get("prompts") or {}).get(overall.get("default_prompt_name"))
        self.prompt: str = (default or "") if prompt is None else prompt
        self.kept_width: int | None = overall.get("truncate_dim")
        self.width = self._width(config.get("hidden_size") or config.get("dim"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, self._arguments  # Another machine fetches its own files.

    def _read_modules(self, settings: Path) -> None:
        modules = read_json(settings / "modules.json", required=False)
        if not modules:
            self.layers.append(normalize)
        for module in modules:
            folder = settings / module["path"]
            match module["type"].rpartition(".")[2]:
                case "Transformer" | "Dropout":
                    pass
                case "Pooling":
                    config = read_json(folder / "config.json")
                    self.poolings = _poolings(config)
                    self.pools_prompt = config.get("include_prompt", True)
                case "Dense" if self.poolings:
                    self.layers.append(Dense(folder))
                case "Normalize" if self.poolings:
                    self.layers.append(normalize)
                case other:
                    raise UnsupportedError(f"the embedder can't run the {other} module in {folder}")

    def _width(self, hidden: int | None) -> int:
        """The length of a vector, or -1 if only the graph knows."""
        widths = [len(self.poolings) * (hidden or 0)]
        widths += [layer.width for layer in self.layers if isinstance(layer, Dense)]
        return min(widths[-1], self.kept_width or widths[-1]) or -1


def _first_file(source: Source, folder: Path, names: list[str]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise NotFoundError(
        f"the model {source} has no {' or '.join(names)}: export it to ONNX, choose a copy that "
        "has been, or name its ONNX file with file="
    )


def _find_settings(source: Source, folder: Path, config: dict[str, Any]) -> Path:
    """Exports often leave out the pooling and the token limit, but name the original model."""
    if (folder / "modules.json").exists():
        return folder
    origin = config.get("_name_or_path", "")
    is_local = Path(source).expanduser().is_dir()  # A folder never leads to the network.
    if not is_local and _HUB_ID.fullmatch(origin):
        try:
            with suppress(NotFoundError):
                if ((original := fetch(origin, _SETTINGS)) / "modules.json").exists():
                    return original
        except UnavailableError as error:
            raise UnavailableError(
                f"{source} leaves its pooling to the model that it was exported from. Give "
                f"pooling= and max_tokens=, or make that model reachable: {error}"
            ) from error
    logging.getLogger("asynctriton").warning(
        "%s has no modules.json to name its pooling. Unless the graph pools, the embedder takes "
        "the normalised mean. Give pooling= and max_tokens= to choose.",
        source,
    )
    return folder


def _poolings(config: dict[str, Any]) -> list[str]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else modes


def _token_limit(
    chosen: int | None,
    transformer: dict[str, Any],
    tokenizer: dict[str, Any],
    config: dict[str, Any],
) -> int:
    # transformers writes 1e30 or -1 for no limit.
    stated = tokenizer.get("model_max_length"), config.get("max_position_embeddings")
    limits = [int(each) for each in stated if each and 0 < each < 2**31]
    if chosen is None:
        return int(transformer.get("max_seq_length") or min(limits, default=512))
    check_number("max_tokens", chosen, least=1)
    if chosen > max(limits, default=chosen):
        raise InvalidArgumentError(f"max_tokens is {chosen}, but the model takes {max(limits)}")
    return chosen
