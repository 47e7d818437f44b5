"""The engine that scores on Ray Data. Ray schedules the chunks, and redoes those of a lost worker.

The file is read and the result written on this machine, so the workers need neither.
"""

import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

# Ray reads this when it is imported, and reports how it is used without it.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle

from asynctriton.errors import InternalError, TritonError, UnavailableError
from asynctriton.scoring.chunks import Chunk, recut
from asynctriton.scoring.engine import BackgroundServer, Engine, LocalEngine, Models, Scored
from asynctriton.scoring.scorer import Options, RowModel, Scorer
from asynctriton.scoring.sources import Source

BATCHES_PER_CHUNK = 16
FEWEST_ROWS = 256
CHUNKS_PER_WORKER = 8
RETRIES = 3
"""Of a chunk whose worker died. Ray's default never gives up on a row that crashes its model."""


class RayEngine(Engine):
    def __init__(self, models: Models, workers: int, cpus: float, gpus: float) -> None:
        self._models, self._workers = models, workers
        self._resources: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus}

    def start(self, options: Options) -> tuple[RowModel, dict[str, str]]:
        try:
            # Never a new cluster: a starting Ray opens ports and asks clouds' metadata services.
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
        except ConnectionError as error:
            raise UnavailableError(
                "found no Ray cluster. Start one with `ray start --head`, or set RAY_ADDRESS"
            ) from error
        self._warn_of_shortage()
        # On a worker, since this machine may lack the model's GPU. Its process ends with the call.
        describe = ray.remote(max_calls=1, **self._resources)(_describe)
        try:
            found: tuple[RowModel, dict[str, str]] = ray.get(describe.remote(self._models, options))
        except ray.exceptions.RayError as error:
            raise _ours(error) from error
        return found

    def score(self, scorer: Scorer, source: Source, skip: int) -> Scored:
        largest = BATCHES_PER_CHUNK * scorer.model.batch_size
        fewest_chunks = CHUNKS_PER_WORKER * self._workers

        # Not by time, as in one process: if Ray reads again, it counts on the same chunks.
        def size(chunk: Chunk) -> int:
            return max(FEWEST_ROWS, min(largest, chunk.expected_rows // fewest_chunks))

        def read(_: pa.Table) -> Iterator[pa.Table]:
            yield from map(_packed, recut(source.chunks(), skip, size))

        _configure(ray.data.DataContext.get_current())
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        dataset = (
            ray.data.from_items([0])
            .map_batches(read, batch_size=None, num_cpus=0, label_selector=here)
            .map_batches(
                _Worker,
                fn_constructor_args=(self._models, scorer),
                batch_size=None,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=self._workers),
                max_task_retries=RETRIES,
                **self._resources,
            )
        )
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                yield from _unpacked(block)
        except ray.exceptions.RayError as error:
            raise _ours(error) from error

    def close(self) -> None:
        ray.shutdown()

    def _warn_of_shortage(self) -> None:
        """Ray waits for a cluster to grow, which would look like a hang."""
        for kind in "CPU", "GPU":
            needed = self._workers * self._resources[f"num_{kind.lower()}s"]
            if needed > (found := ray.cluster_resources().get(kind, 0)):
                print(
                    f"The workers need {needed:g} {kind}s and the cluster has {found:g}. "
                    "Those that don't fit wait for it to grow.",
                    file=sys.stderr,
                )


class _Worker:
    def __init__(self, models: Models, scorer: Scorer) -> None:
        self._background, self._scorer = BackgroundServer(models.server()), scorer

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for chunk in _unpacked(block):
            scores = self._background.submit(self._scorer, chunk.table, chunk.errors).result()
            yield _packed((chunk, scores))


def _describe(models: Models, options: Options) -> tuple[RowModel, dict[str, str]]:
    engine = LocalEngine(models)
    try:
        return engine.start(options)
    finally:
        engine.close()


def _configure(context: ray.data.DataContext) -> None:
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # A block for each chunk, or Ray gathers 128 MiB first.
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _packed(value: object) -> pa.Table:
    """A chunk travels as one opaque cell, so that Ray changes no column's name or type."""
    data = cloudpickle.dumps(value)  # type: ignore[no-untyped-call]
    return pa.table({"chunk": pa.array([data], pa.large_binary())})


def _unpacked(block: pa.Table) -> Iterator[Any]:
    for column in block.columns:  # An empty block has none.
        yield from (cloudpickle.loads(cell.as_buffer()) for cell in column)


def _ours(error: ray.exceptions.RayError) -> Exception:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, TritonError) and not isinstance(cause, ray.exceptions.RayError):
            return cause
        cause = getattr(cause, "cause", None) or cause.__cause__
    if isinstance(error, ray.exceptions.RayActorError):
        return InternalError(
            f"a worker died {RETRIES + 1} times on the same rows. If a row crashes the model, "
            f"give the model processes=True, so that only its batch fails. {error}"
        )
    return InternalError(f"Ray gave up: {error}")
