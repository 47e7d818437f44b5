"""`embedder`: a sentence-transformers model on onnxruntime, as a batching `Model`."""

import functools
import mmap
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynctriton import Model, Spec, current_context, model, onnx_session, usable_cores
from asynctriton.errors import UnsupportedError, check_number
from asynctriton.extras import needs_extra
from asynctriton.text.pooling import POOLINGS, Floats
from asynctriton.text.recipe import Recipe
from asynctriton.text.source import Source, default_name, read_tokenizer

with needs_extra("text"):
    from tokenizers import Truncation

# What a graph may take, made from a text's tokens and the length of its padding.
_INPUTS: dict[str, Callable[[list[int], int], list[int]]] = {
    "input_ids": lambda row, padding: row + [0] * padding,
    "attention_mask": lambda row, padding: [1] * len(row) + [0] * padding,
    "token_type_ids": lambda row, padding: [0] * (len(row) + padding),
    "position_ids": lambda row, padding: list(range(len(row) + padding)),
}
_POOLED = "sentence_embedding"
_RUN_COST = 16
"""What one more run of the graph costs, in tokens: it reads all the weights again."""
_CUT_MARGIN = 256
"""More tokens than cutting a text in the middle of a word can change."""
_LARGEST_COPIED = 512 * 2**20
"""The bytes of the largest model that is worth holding twice for its lanes."""


def embedder(
    source: Source,
    name: str | None = None,
    *,
    file: str | None = None,
    pooling: str | None = None,
    max_tokens: int | None = None,
    prompt: str | None = None,
    token_budget: int = 512,
    threads: int | None = None,
    max_batch_size: int = 256,
    **options: Any,
) -> Model:
    """A model from "text" to "embedding", given a hub id or a folder. This fetches its files.

    `file`, `pooling`, `max_tokens` and `prompt` override what the model's files say. No run of the
    graph holds more than `token_budget` tokens, unless one text does. Other options are `@model`'s.
    """
    check_number("token_budget", token_budget, least=1)
    check_number("max_batch_size", max_batch_size, least=1)
    recipe = Recipe(source, file, pooling, max_tokens, prompt)
    return model(
        name=default_name(source) if name is None else name,
        inputs={"text": Spec(str, ())},
        outputs={"embedding": Spec("float32", (recipe.width,))},
        max_batch_size=max_batch_size,
        **options,
    )(functools.partial(Embedder, recipe, token_budget, threads, options.get("instances", 1)))


class Embedder:
    """Runs a batch as groups of similar length.

    A few texts finish soonest with all threads on one run. Many finish soonest in lanes, each one
    thread with runs of its own, since threads then never wait for each other. onnxruntime fixes
    the threads of a session, so lanes need a second one.
    """

    def __init__(
        self, recipe: Recipe, token_budget: int, threads: int | None, instances: int
    ) -> None:
        self._recipe = recipe
        tokenizer = read_tokenizer(recipe.folder)
        tokenizer.truncation = Truncation(recipe.max_tokens, direction=recipe.truncation_side)
        self._tokenizer = tokenizer.compile()
        self._unpooled = 0 if recipe.pools_prompt else self._prompt_length()
        self._poolings = [POOLINGS[mode] for mode in recipe.poolings or ["mean"]]

        threads = max(1, usable_cores() // instances) if threads is None else threads
        self._session = onnx_session(recipe.graph, threads=threads, huge_pages=True)
        # Such a graph shares one scale across a run, so a text's neighbours would change it.
        self._token_budget = 1 if _is_dynamically_quantised(recipe.graph) else token_budget
        self._inputs = self._read_inputs()
        outputs = [each.name for each in self._session.get_outputs()]
        self._outputs = [_POOLED] if _POOLED in outputs and not recipe.poolings else outputs[:1]

        self._lanes = threads if recipe.graph_bytes <= _LARGEST_COPIED else 1
        self._lane_session = onnx_session(recipe.graph, threads=1) if self._lanes > 1 else None
        self._lane_threads = ThreadPoolExecutor(self._lanes, "asynctriton-embedder")

    def close(self) -> None:
        self._lane_threads.shutdown()

    def __call__(self, text: NDArray[np.object_]) -> dict[str, Floats]:
        rows = [self._tokenize(each) for each in text.tolist()]
        lengths = [len(row) for row in rows]
        for request in current_context().requests:
            request.response_parameters["prompt_tokens"] = sum(lengths[request.rows])

        share = sum(lengths) // self._lanes
        in_lanes = self._lane_session is not None and max(lengths) <= share
        session = self._lane_session if in_lanes else self._session
        budget = min(self._token_budget, share) if in_lanes else self._token_budget
        groups = group_by_length(lengths, budget)
        run_each: Callable[..., Iterable[list[Floats]]] = (
            self._lane_threads.map if in_lanes else map
        )
        parts = run_each(lambda group: self._embed(session, [rows[at] for at in group]), groups)
        vectors: list[Any] = [None] * len(rows)
        for group, part in zip(groups, parts, strict=True):
            for at, vector in zip(group, part, strict=True):
                vectors[at] = vector
        return {"embedding": np.array(vectors)}

    def _read_inputs(self) -> dict[str, type]:
        inputs: dict[str, type] = {
            each.name: np.int32 if each.type == "tensor(int32)" else np.int64
            for each in self._session.get_inputs()
        }
        if not {"input_ids", "attention_mask"} <= inputs.keys() <= _INPUTS.keys():
            raise UnsupportedError(
                f"expected a graph that takes the first two or more of {list(_INPUTS)}, "
                f"but {self._recipe.graph} takes {list(inputs)}"
            )
        return inputs

    def _tokenize(self, text: str) -> list[int]:
        text = self._recipe.prompt + text
        # The tokenizer reads a whole text before it truncates. Cut well past the tokens that stay.
        enough = self._recipe.max_tokens + _CUT_MARGIN
        size = 8 * enough
        while 2 * size < len(text):
            part = text[:size] if self._recipe.truncation_side == "right" else text[-size:]
            if len(self._tokenizer.encode(part, truncation=None)) >= enough:
                text = part
            size *= 4
        return self._tokenizer.encode(text.lower() if self._recipe.lower_case else text).ids

    def _prompt_length(self) -> int:
        """The tokens that come before the text's own."""
        if not self._recipe.prompt:
            return 0
        tokens = self._tokenize("")
        last = self._tokenizer.added_tokens.get(tokens[-1])
        return len(tokens) - bool(last and last.special)

    def _embed(self, session: Any, rows: list[list[int]]) -> list[Floats]:
        length = len(rows[-1]) or 1
        feed = {
            name: np.array([_INPUTS[name](row, length - len(row)) for row in rows], dtype)
            for name, dtype in self._inputs.items()
        }
        output = session.run(self._outputs, feed)[0].astype(np.float32, copy=False)
        return [self._finish(output[at], len(row)) for at, row in enumerate(rows)]

    def _finish(self, output: Floats, length: int) -> Floats:
        vector, start = output, self._unpooled
        if output.ndim == 2:
            # With nothing to pool, the vector is zero.
            tokens = output[start:length] if start < length else np.zeros_like(output[:1])
            pooled = [pool(tokens, start) for pool in self._poolings]
            vector = np.concatenate(pooled) if len(pooled) > 1 else pooled[0].copy()
        for layer in self._recipe.layers:
            vector = layer(vector)
        return vector[: self._recipe.kept_width]


def _is_dynamically_quantised(graph: Path) -> bool:
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(b"DynamicQuantize") >= 0


def group_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Splits the rows into runs of rising length, with the least cost in padding and in runs."""
    if len(lengths) == 1:
        return [[0]]
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    costs, starts = [0], [0]  # Of the best split of each prefix, and where its last run starts.
    for end, row in enumerate(order, start=1):
        length = lengths[row] or 1
        earliest = max(0, end - max(1, budget // length))
        cost, start = min((costs[at] + (end - at) * length, at) for at in range(earliest, end))
        costs.append(cost + _RUN_COST)
        starts.append(start)
    groups, end = [], len(order)
    while end:
        groups.append(order[starts[end] : end])
        end = starts[end]
    # The longest runs go first, so that lanes end together.
    return sorted(groups, key=lambda group: len(group) * lengths[group[-1]], reverse=True)
