"""A bar on a terminal, and plain lines anywhere else."""

import os
import time
from datetime import timedelta
from typing import Self, TextIO

BAR_WIDTH = 24
REDRAW_EVERY = 0.1
LONGEST_SILENCE = 30.0


class Progress:
    def __init__(self, stream: TextIO, resumed_at: int) -> None:
        self._stream, self._resumed_at = stream, resumed_at
        self._terminal = stream.isatty()
        self._started = time.monotonic()
        self._due = 0.0 if self._terminal else 1.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal:
            self._stream.write("\r\x1b[K")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def rate(self, rows: int) -> str:
        rate = (rows - self._resumed_at) / self.seconds
        return f"{rate:,.{0 if rate >= 100 else 1}f} rows/s"

    def update(self, rows: int, expected: int, failed: int) -> None:
        if (seconds := self.seconds) < self._due:
            return
        share = rows / max(rows, expected)
        left = round(seconds * max(expected - rows, 0) / (rows - self._resumed_at))
        line = f"{int(share * 100):3}% {rows:,} rows, {self.rate(rows)}, {timedelta(0, left)} left"
        if failed:
            line += f", {failed:,} failed"
        if self._terminal:
            bar = ("#" * int(share * BAR_WIDTH)).ljust(BAR_WIDTH, "-")
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
            self._stream.write(f"\r{f'[{bar}] {line}'[: columns - 1]}\x1b[K")
            self._due = seconds + REDRAW_EVERY
        else:
            self._stream.write(f"{line}\n")
            self._due = seconds + min(seconds, LONGEST_SILENCE)
        self._stream.flush()
