"""What a `config.json` says about a model of the Llama family."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from asynctriton.errors import InvalidArgumentError, UnsupportedError

FAMILY = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

type Config = Mapping[str, Any]


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    epsilon: float
    tied_embeddings: bool
    normalises_heads: bool
    windows: tuple[int | None, ...]
    """For each layer, how many tokens back it attends. None is all."""
    frequencies: NDArray[np.float32]
    """The rotary embedding's angle per position, for each pair of a head's channels."""

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        _refuse_unsupported(config)
        try:
            heads = config["num_attention_heads"]
            qwen3 = config["model_type"] == "qwen3"
            head_width = config.get("head_dim") or (
                128 if qwen3 else config["hidden_size"] // heads
            )
            if head_width % 16:  # onnxruntime's attention would fail on every request.
                raise UnsupportedError(f"the generator can't run heads of width {head_width}")
            return cls(
                vocabulary=config["vocab_size"],
                width=config["hidden_size"],
                inner_width=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_width=head_width,
                context=config["max_position_embeddings"],
                epsilon=float(config.get("rms_norm_eps", 1e-6)),
                tied_embeddings=config.get("tie_word_embeddings", False),
                normalises_heads=qwen3,
                windows=_windows(config),
                frequencies=_frequencies(config, head_width),
            )
        except KeyError as error:
            raise InvalidArgumentError(f"the model's config.json lacks {error}") from None


def _refuse_unsupported(config: Config) -> None:
    kind = config.get("model_type")
    names = config.get("architectures") or [FAMILY.get(str(kind), kind)]
    if kind not in FAMILY or FAMILY[kind] not in names:
        raise UnsupportedError(
            f"the generator can't run the architecture {names[0]} (model type {kind!r}). "
            f"It runs {', '.join(FAMILY.values())}"
        )
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", "quantised")
        raise UnsupportedError(f"the generator can't run {method} weights")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise UnsupportedError(f"the generator can't run the activation {activation!r}")


def _windows(config: Config) -> tuple[int | None, ...]:
    layers = range(config["num_hidden_layers"])
    window = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        return tuple(window for _ in layers)
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return tuple(None for _ in layers)
    if kinds := config.get("layer_types"):
        return tuple(window if kinds[layer] == "sliding_attention" else None for layer in layers)
    first = config.get("max_window_layers", 28)
    return tuple(window if layer >= first else None for layer in layers)


def _frequencies(config: Config, head_width: int) -> NDArray[np.float32]:
    # transformers 5 writes `rope_parameters`, where earlier releases wrote two other keys.
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("the generator can't run a partial_rotary_factor other than 1")
    exponents = np.arange(0, head_width, 2, dtype=np.float32) / head_width
    plain = 1 / np.float32(rope.get("rope_theta", 10_000)) ** exponents
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            kept = np.ones_like(plain)
        case "linear":
            kept = np.zeros_like(plain)
        case "llama3":
            turns = rope["original_max_position_embeddings"] * plain / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
        case other:
            raise UnsupportedError(f"the generator can't run the rope type {other!r}")
    slowed = plain if kept.all() else plain / rope["factor"]
    return np.asarray(kept * plain + (1 - kept) * slowed, np.float32)
