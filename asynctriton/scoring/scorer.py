"""Runs the rows of a table through a model, so that a bad row fails alone."""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from asynctriton import Server, Spec, TritonError, UnavailableError
from asynctriton.errors import InvalidArgumentError, suggest
from asynctriton.scoring.arrays import Array, Rows, is_text
from asynctriton.scoring.columns import Choices, match_columns, new_names
from asynctriton.scoring.inputs import FAN_OUT, Batch, Feed, batches
from asynctriton.scoring.outputs import column_type, output_columns

STREAMS = 32
BUSY_PAUSES = 0.0, 0.1, 0.5, 2.0

type Pieces = list[tuple[Rows, Mapping[str, Array]]]
type Failures = list[tuple[Batch, Exception]]


@dataclass(frozen=True)
class Options:
    """The user's choices that decide the result."""

    model: str | None = None
    columns: Choices = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    batch_size: int | None = None
    binary: Sequence[str] = ()
    decimal: str | None = None


@dataclass(frozen=True)
class RowModel:
    """A model as one row of a table sees it."""

    name: str
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    batch_size: int
    """Rows in a request, or 0 if a request is one row and has no axis for rows."""
    streams: bool

    @classmethod
    def of(cls, server: Server, options: Options) -> Self:
        name = options.model or _only(list(server.models))
        signature = server.signature(name)
        inputs, outputs = dict(signature.inputs), dict(signature.outputs)
        for key in set(options.binary) - outputs.keys():
            raise InvalidArgumentError(f"the model has no output {key!r}; {suggest(key, outputs)}")
        for key, spec in outputs.items():
            if is_text(spec):  # Triton has one type for text and bytes, and it is mostly text.
                outputs[key] = replace(spec, dtype=bytes if key in options.binary else str)
        size = signature.max_batch_size
        if signature.decoupled:
            outputs = {key: _streamed(spec) for key, spec in outputs.items()}
            size = min(size, 1)
        elif size:
            size = min(size, options.batch_size or size)
        elif options.batch_size:
            inputs, outputs = _without_first_axis(inputs), _without_first_axis(outputs)
            size = options.batch_size
        return cls(name, inputs, outputs, size, signature.decoupled)


class Scorer:
    """Knows which columns feed the model. It holds no server, so it can go to another process."""

    def __init__(self, model: RowModel, schema: pa.Schema, options: Options) -> None:
        self.model = model
        self._keywords: dict[str, Any] = {"parameters": dict(options.parameters), "device": "cpu"}
        matched = match_columns(model.inputs, options.columns, schema.names)
        self.feeds = [
            Feed(name, model.inputs[name], columns, options.decimal)
            for name, columns in matched.items()
        ]
        for feed in self.feeds:
            feed.check(schema)
        names = new_names([*model.outputs, "error"], model.name, schema.names)
        types = [*map(column_type, model.outputs.values()), pa.string()]
        self.schema = pa.schema(zip(names, types, strict=True))

    async def score(
        self, server: Server, table: pa.RecordBatch, unreadable: Mapping[int, str]
    ) -> pa.RecordBatch:
        """The new columns for these rows. Those in `unreadable` only get their reason."""
        errors = dict(unreadable)
        requests = [
            request
            for batch in batches(table, self.feeds, errors)
            for request in self._by_length(batch).split(self.model.batch_size or 1)
        ]
        pieces = await self._run(server, requests, errors)
        columns = output_columns(self.model.outputs, pieces, errors, table.num_rows)
        return pa.record_batch(columns, self.schema)

    async def _run(self, server: Server, requests: list[Batch], errors: dict[int, str]) -> Pieces:
        """Runs failed requests again in ever smaller parts, until only the bad rows fail."""
        attempt = self._stream if self.model.streams else self._infer
        pieces: Pieces = []
        concurrency, pauses = None, list(BUSY_PAUSES)
        while requests:
            failures = await attempt(server, requests, concurrency, pieces)
            requests = []
            # A full queue is no fault of the row.
            is_busy = pauses and any(isinstance(error, UnavailableError) for _, error in failures)
            for request, error in failures:
                if is_busy and isinstance(error, UnavailableError):
                    requests.append(request)
                elif len(request) > 1:
                    requests += request.split(math.ceil(len(request) / FAN_OUT))
                else:
                    errors[int(request.rows[0])] = str(error)
            if is_busy:
                concurrency = 1
                await asyncio.sleep(pauses.pop(0))
        return pieces

    async def _infer(
        self, server: Server, requests: list[Batch], concurrency: int | None, pieces: Pieces
    ) -> Failures:
        failures: Failures = []
        answered = iter(requests)
        async for result in server.map(
            self.model.name,
            map(self._inputs, requests),
            concurrency=concurrency,
            return_exceptions=True,
            **self._keywords,
        ):
            request = next(answered)
            if isinstance(result, Exception):
                failures.append((request, result))
            else:
                pieces.append((request.rows, self._by_row(result, len(request))))
        return failures

    async def _stream(
        self, server: Server, requests: list[Batch], concurrency: int | None, pieces: Pieces
    ) -> Failures:
        failures: Failures = []

        async def work(shared: Iterator[Batch]) -> None:
            for request in shared:
                stream = server.stream(self.model.name, self._inputs(request), **self._keywords)
                try:
                    pieces.append((request.rows, self._gathered([item async for item in stream])))
                except TritonError as error:
                    failures.append((request, error))

        shared = iter(requests)
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency or STREAMS):
                group.create_task(work(shared))
        return failures

    def _by_length(self, batch: Batch) -> Batch:
        """Texts of like length go together, so that a model pads little."""
        texts = [array for array in batch.arrays.values() if array.dtype == object]
        if self.model.batch_size < 2 or not texts or texts[0].size != len(batch):
            return batch
        return batch[np.argsort([-len(text) for text in texts[0].flat], kind="stable")]

    def _inputs(self, request: Batch) -> Mapping[str, Array]:
        if self.model.batch_size:
            return request.arrays
        return {name: array[0, ...] for name, array in request.arrays.items()}

    def _by_row(self, response: Mapping[str, Any], rows: int) -> dict[str, Array]:
        arrays = dict(response)
        if not self.model.batch_size:
            return {name: array[np.newaxis] for name, array in arrays.items()}
        for name, array in arrays.items():
            if len(array) != rows:
                raise InvalidArgumentError(
                    f"output {name!r} has {len(array)} row(s) for {rows}, so the first axis of "
                    f"{self.model.name!r} is not rows. Leave --batch-size out"
                )
        return arrays

    def _gathered(self, responses: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
        """One row's stream: its pieces of text joined, and its numbers in a list."""
        arrays = {}
        for name, spec in self.model.outputs.items():
            items = [response[name] for response in responses if name in response]
            if is_text(spec):
                arrays[name] = np.array([b"".join(b"".join(item.flat) for item in items)], object)
            else:
                values = np.concatenate(items, axis=None) if items else np.empty(0, spec.dtype)
                arrays[name] = values[np.newaxis]
        return arrays


def _only(models: list[str]) -> str:
    if len(models) != 1:
        found = ", ".join(map(repr, sorted(models))) or "none"
        raise InvalidArgumentError(f"choose a model with --model. Models found: {found}")
    return models[0]


def _streamed(spec: Spec) -> Spec:
    return replace(spec, shape=() if is_text(spec) else (-1,))


def _without_first_axis(specs: dict[str, Spec]) -> dict[str, Spec]:
    for name, spec in specs.items():
        if spec.shape[:1] != (-1,):
            raise InvalidArgumentError(
                f"--batch-size needs a first axis for rows, and {name!r} has shape {spec.shape}"
            )
    return {name: replace(spec, shape=spec.shape[1:]) for name, spec in specs.items()}
