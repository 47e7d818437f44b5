"""`embedder`: a sentence-transformers model on onnxruntime, as a batching `Model`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynctriton import Model, Spec, current_context, model, onnx_session
from asynctriton.errors import UnsupportedError, check_number
from asynctriton.extras import needs_extra
from asynctriton.text.pooling import POOLINGS, Floats
from asynctriton.text.recipe import Recipe
from asynctriton.text.source import Source, default_name, read_tokenizer

with needs_extra("text"):
    from tokenizers import Truncation

_INPUTS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
_POOLED = "sentence_embedding"
_RUN_COST = 16
"""What one more run of the graph costs, in tokens: it reads all the weights again."""


def embedder(
    source: Source,
    name: str | None = None,
    *,
    file: str | None = None,
    pooling: str | None = None,
    max_tokens: int | None = None,
    prompt: str | None = None,
    token_budget: int = 1024,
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
    )(functools.partial(Embedder, recipe, token_budget, threads))


class Embedder:
    def __init__(self, recipe: Recipe, token_budget: int, threads: int | None) -> None:
        self._recipe = recipe
        self._token_budget = token_budget
        tokenizer = read_tokenizer(recipe.folder)
        tokenizer.truncation = Truncation(recipe.max_tokens, direction=recipe.truncation_side)
        self._tokenizer = tokenizer.compile()
        self._unpooled = 0 if recipe.pools_prompt else self._prompt_length()

        # A memory pattern would be kept for every shape of batch.
        options = {"enable_mem_pattern": False}
        self._session = onnx_session(recipe.graph, threads=threads, options=options)
        self._inputs = {
            each.name: np.int32 if each.type == "tensor(int32)" else np.int64
            for each in self._session.get_inputs()
        }
        if not set(_INPUTS[:2]) <= self._inputs.keys() <= set(_INPUTS):
            raise UnsupportedError(
                f"expected a graph that takes {' and '.join(_INPUTS[:2])}, and perhaps "
                f"{' and '.join(_INPUTS[2:])}, but {recipe.graph} takes {list(self._inputs)}"
            )
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = _POOLED if _POOLED in outputs and not recipe.poolings else outputs[0]

    def __call__(self, text: NDArray[np.object_]) -> dict[str, Floats]:
        rows = [self._tokenize(each) for each in text]
        lengths = [len(row) for row in rows]
        groups = group_by_length(lengths, self._token_budget)
        parts = [self._embed([rows[index] for index in group]) for group in groups]
        vectors = np.empty((len(rows), parts[0].shape[1]), np.float32)
        for group, part in zip(groups, parts, strict=True):
            vectors[group] = part
        for request in current_context().requests:
            request.response_parameters["prompt_tokens"] = sum(lengths[request.rows])
        return {"embedding": vectors}

    def _tokenize(self, text: str) -> list[int]:
        text = self._recipe.prompt + text
        return self._tokenizer.encode(text.lower() if self._recipe.lower_case else text).ids

    def _prompt_length(self) -> int:
        """The tokens that come before the text's own."""
        if not self._recipe.prompt:
            return 0
        tokens = self._tokenize("")
        last = self._tokenizer.added_tokens.get(tokens[-1])
        return len(tokens) - bool(last and last.special)

    def _embed(self, rows: list[list[int]]) -> Floats:
        ids, mask, types, positions = np.zeros((4, len(rows), len(rows[-1]) or 1), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            mask[index, : len(row) or 1] = 1
        positions += np.arange(ids.shape[1])
        known = dict(zip(_INPUTS, (ids, mask, types, positions), strict=True))
        feed = {name: known[name].astype(kind, copy=False) for name, kind in self._inputs.items()}
        vectors: Floats = self._session.run([self._output], feed)[0].astype(np.float32, copy=False)
        if vectors.ndim == 3:
            weights = mask.astype(np.float32)
            weights[:, : self._unpooled] = 0
            modes = self._recipe.poolings or ["mean"]
            vectors = np.concatenate([POOLINGS[mode](vectors, weights) for mode in modes], axis=1)
        for layer in self._recipe.layers:
            vectors = layer(vectors)
        return vectors[:, : self._recipe.kept_width]


def group_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Splits the rows into runs of rising length, with the least cost in padding and in runs."""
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
    return groups
