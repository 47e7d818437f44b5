"""Runs the graph on onnxruntime, with past and present bound to the same cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from asynctriton import usable_cores
from asynctriton.text.llm.architecture import Architecture
from asynctriton.text.llm.cache import Cache
from asynctriton.text.llm.graph import Graph, cache_names
from asynctriton.text.llm.weights import Weights
from asynctriton.text.source import read_json


class Feed(NamedTuple):
    """Tokens to append to a row of the cache that holds `position` tokens."""

    row: int
    position: int
    tokens: Sequence[int]


class Engine:
    def __init__(
        self, folder: Path, *, rows: int, cache_bytes: int, threads: int | None = None
    ) -> None:
        self.architecture = shape = Architecture.from_config(read_json(folder / "config.json"))
        self.cache = Cache(shape, rows, cache_bytes)
        weights = Weights(folder)
        self._embeddings = weights.read("model.embed_tokens.weight", shape.vocabulary, shape.width)
        self._session = _open_session(Graph(shape, weights, self.cache.capacity), threads)
        self._binding = self._session.io_binding()
        self._bound: dict[str, slice] = {}

    def run(self, decoding: Sequence[Feed], prompt: Feed | None = None) -> NDArray[np.float32]:
        """Logits after each feed of `decoding`, which have one token each, then after `prompt`."""
        rows = max((feed.row for feed in decoding), default=0) + 1
        used = [feed.row for feed in decoding]
        tokens = [feed.tokens[0] for feed in decoding]
        spread, last_position, new_tokens = np.zeros((3, rows), np.int32)
        spread[used] = range(len(used))
        last_position[used] = [feed.position for feed in decoding]
        new_tokens[used] = 1
        self._bind_cache("decode", slice(0, rows))

        wanted = list(range(len(used)))
        row, position, chunk = prompt or Feed(0, 0, ())
        chunk_spread = range(len(tokens), len(tokens) + len(chunk)) or [0]
        tokens += chunk
        if prompt:
            wanted.append(len(tokens) - 1)
        if prompt or "prompt" not in self._bound:
            self._bind_cache("prompt", slice(row, row + 1))

        chunk_end = max(position + len(chunk), 1)
        indices = {
            "collect": [[*used, *range(rows, rows + len(chunk))]],
            "wanted": wanted,
            "longest": max(last_position.max() + 1, chunk_end),
            "decode.spread": spread[:, None],
            "decode.last_position": last_position,
            "decode.new_tokens": new_tokens,
            "prompt.spread": [chunk_spread],
            "prompt.last_position": [chunk_end - 1],
            "prompt.new_tokens": [len(chunk)],
        }
        inputs: dict[str, NDArray[np.generic]] = {
            name: np.array(value, np.int32) for name, value in indices.items()
        }
        inputs["embeddings"] = self._embeddings[tokens].astype(np.float32)[None]
        for name, array in inputs.items():
            self._binding.bind_input(name, *_address(array))
        logits = np.empty((len(wanted), self.architecture.vocabulary), np.float32)
        self._binding.bind_output("logits", *_address(logits))
        self._session.run_with_iobinding(self._binding)
        return logits

    def _bind_cache(self, lane: str, rows: slice) -> None:
        if self._bound.get(lane) == rows:
            return
        layers = range(self.architecture.layers)
        past = [name for layer in layers for name in cache_names(lane, layer, "past")]
        present = [name for layer in layers for name in cache_names(lane, layer, "present")]
        for before, after, tensor in zip(past, present, self.cache.tensors[:, rows], strict=True):
            address = _address(tensor)
            self._binding.bind_input(before, *address)
            self._binding.bind_output(after, *address)
        self._bound[lane] = rows


def _address(array: NDArray[np.generic]) -> tuple[object, ...]:
    return "cpu", 0, array.dtype, array.shape, array.ctypes.data


def _open_session(graph: Graph, threads: int | None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # No spin between runs.
    options.enable_mem_pattern = False  # It would keep a plan for every shape that it has seen.
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in graph.constants.values()]
    options.add_external_initializers(list(graph.constants), values)
    return onnxruntime.InferenceSession(graph.model, options, providers=["CPUExecutionProvider"])
