"""Decides, at each step, who has room in the KV cache and whose prompt is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from asynctriton.text.llm.cache import BLOCK
from asynctriton.text.llm.engine import Engine, Feed


@dataclass(eq=False)
class Tokens:
    """A prompt and its answer so far."""

    ids: list[int]
    limit: int
    """The length at which the answer ends, if nothing ends it sooner."""
    cached: int = 0

    @property
    def unread(self) -> int:
        return len(self.ids) - self.cached


class Batch:
    def __init__(self, engine: Engine, prompt_chunk: int) -> None:
        self._engine = engine
        self._prompt_chunk = prompt_chunk
        self._rows: dict[Tokens, int] = {}
        self._row_count: int = engine.cache.tensors.shape[1]
        self._shortest_first = False

    def step(self, active: Sequence[Tokens]) -> dict[Tokens, NDArray[np.float32]]:
        """The logits of those whose next token is due. `active` has the oldest first."""
        running = self._make_room(active)
        decoding = [each for each in running if each.unread == 1]
        chunks = self._chunks([each for each in running if each.unread > 1])
        logits: dict[Tokens, NDArray[np.float32]] = {}
        # The graph reads one prompt in a run, and the answers ride along with the last.
        for chunk in chunks[:-1]:
            logits |= self._run([], chunk)
        return logits | self._run(decoding, *chunks[-1:])

    def drop(self, tokens: Tokens) -> None:
        """Frees its row. If it runs again, it is read from the start."""
        if (row := self._rows.pop(tokens, None)) is not None:
            self._engine.cache.clear(row)
            tokens.cached = 0

    def _make_room(self, active: Sequence[Tokens]) -> list[Tokens]:
        """Serves the oldest first, so that each finishes. Paused ones keep what is left."""
        present = set(active)
        queue = [*active, *(each for each in self._rows if each not in present)]
        free, fitting = self._engine.cache.blocks, 0
        for each in queue[: self._row_count]:
            # A newcomer needs room to grow as well, or it would be read only to be dropped.
            length = len(each.ids) + (0 if each in self._rows else BLOCK)
            free -= math.ceil(min(length, each.limit) / BLOCK)
            if free < 0:
                break
            fitting += 1
        for each in queue[fitting:]:
            self.drop(each)
        for each in queue[:fitting]:
            if each not in self._rows:
                self._rows[each] = min(set(range(self._row_count)) - set(self._rows.values()))
        return queue[: min(fitting, len(active))]

    def _chunks(self, reading: list[Tokens]) -> list[tuple[Tokens, int]]:
        # Taking turns, a long prompt neither blocks the short ones nor starves behind them.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            reading.sort(key=lambda each: each.unread)
        chunks: list[tuple[Tokens, int]] = []
        budget = self._prompt_chunk
        for each in reading:
            if chunks and each.unread > budget:  # A run of its own pays only if it ends the prompt.
                break
            chunks.append((each, min(each.unread, budget)))
            budget -= chunks[-1][1]
        return chunks

    def _run(
        self, decoding: list[Tokens], chunk: tuple[Tokens, int] | None = None
    ) -> dict[Tokens, NDArray[np.float32]]:
        counts = dict.fromkeys(decoding, 1) | dict([chunk] if chunk else [])
        if not counts:
            return {}
        feeds = [
            Feed(self._rows[each], each.cached, each.ids[each.cached : each.cached + count])
            for each, count in counts.items()
        ]
        logits = self._engine.run(feeds[: len(decoding)], feeds[-1] if chunk else None)
        for each, count in counts.items():
            each.cached += count
        return {each: row for each, row in zip(counts, logits, strict=True) if not each.unread}
