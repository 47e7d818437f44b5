"""One request's answer: its options, its tokens so far, and when it ends."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynctriton.errors import InvalidArgumentError, shorten, suggest
from asynctriton.text.llm.batch import Tokens
from asynctriton.text.llm.pieces import Detokenizer, StopFilter
from asynctriton.text.llm.sampling import Sampler
from asynctriton.text.source import read_json

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

# Each request parameter's type, least value and greatest value.
_PARAMETERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-6, 1e6),
    "seed": (int, -math.inf, math.inf),
    "ignore_eos": (bool, False, True),
}


class Defaults:
    """What the model's own files say about sampling, and about the tokens that end an answer."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "generation_config.json", required=False)
        self.options: dict[str, Any] = {
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 1.0,
            "repetition_penalty": 1.0,
        }
        self.options |= {
            name: config[name] for name in self.options if config.get(name) is not None
        }
        if not config.get("do_sample"):
            self.options["temperature"] = 0.0
        if (ends := config.get("eos_token_id")) is None:
            ends = read_json(folder / "config.json").get("eos_token_id")
        self.ends = frozenset(ends if isinstance(ends, list) else [ends])


class Answer:
    def __init__(
        self,
        prompt: list[int],
        parameters: Mapping[str, Any],
        stops: Sequence[str],
        *,
        defaults: Defaults,
        context: int,
        detokenizer: Detokenizer,
    ) -> None:
        options = defaults.options | {name: _checked(name, parameters[name]) for name in parameters}
        _check_stops(stops)
        self._prompt_length = len(prompt)
        self.tokens = Tokens(prompt, min(len(prompt) + options.pop("max_tokens", context), context))
        self._ends = frozenset() if options.pop("ignore_eos", False) else defaults.ends
        seed = options.pop("seed", None)
        random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._sampler = Sampler(**options, random=random)
        self._detokenizer = detokenizer
        self._stops = StopFilter(stops)
        self.finish_reason: str | None = None

    def advance(self, logits: NDArray[np.float32]) -> str:
        """Adds a token, and returns the text that may now go out."""
        ids = self.tokens.ids
        ids.append(token := self._sampler.pick(logits, ids))
        ended = token in self._ends
        last = ended or len(ids) == self.tokens.limit
        text = "" if ended else self._detokenizer.add(token)
        if last:
            text += self._detokenizer.rest()
        text = self._stops.add(text, last=last)
        if last or self._stops.stopped:
            self.finish_reason = "stop" if ended or self._stops.stopped else "length"
        return text

    def summary(self) -> dict[str, Any]:
        return {
            "finish_reason": self.finish_reason,
            "prompt_tokens": self._prompt_length,
            "completion_tokens": len(self.tokens.ids) - self._prompt_length,
        }


def _checked(name: str, value: Any) -> Any:
    if name not in _PARAMETERS:
        hint = "give it as an input" if name == "stop" else suggest(name, _PARAMETERS)
        raise InvalidArgumentError(f"the generator has no parameter {shorten(name)}: {hint}")
    kind, least, most = _PARAMETERS[name]
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise InvalidArgumentError(f"{name} must be of type {kind.__name__}, not {shorten(value)}")
    if not least <= value <= most:
        allowed = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise InvalidArgumentError(f"{name} must be {allowed}, not {value}")
    return value


def _check_stops(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOPS:
        raise InvalidArgumentError(f"there are {len(stops)} stop strings; the limit is {MAX_STOPS}")
    for stop in stops:
        if not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise InvalidArgumentError(
                f"a stop string has from 1 to {MAX_STOP_LENGTH} characters, not {len(stop)}"
            )
