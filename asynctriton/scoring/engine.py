"""Where chunks are scored: the interface, and the engine that uses this process."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from asynctriton import Server
from asynctriton.scoring.chunks import Chunk, recut
from asynctriton.scoring.fingerprint import digest, files_read
from asynctriton.scoring.scorer import Options, RowModel, Scorer
from asynctriton.scoring.sources import Source

CHUNK_SECONDS = 0.75
CHUNK_BYTES = 32 << 20
FEWEST_ROWS = 32

type Scored = Generator[tuple[Chunk, pa.RecordBatch]]


class Models(Protocol):
    def server(self) -> Server: ...

    def origins(self) -> list[Path | str]: ...


class Engine(Protocol):
    def start(self, options: Options) -> tuple[RowModel, dict[str, str]]:
        """Loads the model, and gives it with the fingerprints of its files."""

    def score(self, scorer: Scorer, source: Source, skip: int) -> Scored:
        """Each chunk after the first `skip` rows with its new columns, in order."""

    def close(self) -> None: ...


class BackgroundServer:
    """A server and its event loop on a thread of their own, for callers that have no loop."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        starting = asyncio.run_coroutine_threadsafe(server.start(), self._loop)
        try:
            starting.result()
        except BaseException:
            self.close()
            raise

    def submit(
        self, scorer: Scorer, table: pa.RecordBatch, unreadable: dict[int, str]
    ) -> Future[pa.RecordBatch]:
        scoring = scorer.score(self.server, table, unreadable)
        return asyncio.run_coroutine_threadsafe(scoring, self._loop)

    def close(self) -> None:
        """Cancels whatever still runs."""
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await self.server.aclose(0)
        await asyncio.gather(*others, return_exceptions=True)


class LocalEngine:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._background: BackgroundServer | None = None

    def start(self, options: Options) -> tuple[RowModel, dict[str, str]]:
        with files_read() as files:
            self._background = BackgroundServer(self._models.server())
        model = RowModel.of(self._background.server, options)
        origins = self._models.origins()
        prints = {f"the model's file {file}": digest(file) for file in files.difference(origins)}
        digests = [digest(origin) if isinstance(origin, Path) else origin for origin in origins]
        return model, {"the model": repr((model, digests))} | prints

    def score(self, scorer: Scorer, source: Source, skip: int) -> Scored:
        assert self._background is not None
        pace = _Pace(scorer.model.batch_size)
        chunks = recut(source.chunks(), skip, lambda _: pace.rows)
        running: deque[tuple[Chunk, Future[pa.RecordBatch]]] = deque()

        def oldest(keep: int) -> Iterator[tuple[Chunk, pa.RecordBatch]]:
            while len(running) > keep:
                chunk, future = running.popleft()
                scores = future.result()
                pace.finished(scores)
                yield chunk, scores

        for chunk in chunks:
            running.append((chunk, self._background.submit(scorer, chunk.table, chunk.errors)))
            yield from oldest(keep=1)  # The model has work while a chunk is written.
        yield from oldest(keep=0)

    def close(self) -> None:
        if self._background is not None:
            self._background.close()


class _Pace:
    """Sizes chunks by time: a fast model needs large ones, and a slow one frequent checkpoints."""

    def __init__(self, batch_size: int) -> None:
        self._fewest = self.rows = min(max(FEWEST_ROWS, batch_size), 1024)
        self._last = time.monotonic()

    def finished(self, scores: pa.RecordBatch) -> None:
        now, rows = time.monotonic(), scores.num_rows
        by_time = rows * CHUNK_SECONDS / max(now - self._last, 1e-6)
        by_size = rows * CHUNK_BYTES / max(scores.nbytes, 1)
        self._last = now
        if rows >= self._fewest:  # The short end of a block says little about the rate.
            self.rows = max(self._fewest, int(min(by_time, by_size, 4 * self.rows)))
