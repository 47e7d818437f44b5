"""Finds the header of a delimited file, below any title, and the delimiter that it uses."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

SEARCHED_ROWS = 30


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    spaced: bool
    """A space follows each delimiter, and is no part of the cell."""
    end: int
    """Where the rows begin, in characters."""
    titles: int
    """How many lines of text lie above."""


def find_header(text: str, delimiters: str, suits: Callable[[list[str]], bool]) -> Header | None:
    """The first header whose names suit the model, or else the likeliest one.

    Of equally good delimiters, the first wins.
    """
    candidates = [header for delimiter in delimiters for header in _candidates(text, delimiter)]
    if suitable := [header for header in candidates if suits(header.names)]:
        return min(suitable, key=lambda header: (header.end, -len(header.names)))
    return min(candidates, key=lambda header: (len(header.names) < 2, header.end), default=None)


def _candidates(text: str, delimiter: str) -> Iterator[Header]:
    """Rows with nothing like a table above, so that taking one as the header drops no data."""
    stream = io.StringIO(text, newline="")
    rows = csv.reader(stream, delimiter=delimiter)
    titles = widest = start = 0
    after_gap = True
    for names in islice(rows, SEARCHED_ROWS):
        end = stream.tell()
        filled = sum(bool(name.strip()) for name in names)
        if filled > widest or (filled and after_gap):
            spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
            if spaced:
                line = io.StringIO(text[start:end], newline="")
                names = next(csv.reader(line, delimiter=delimiter, skipinitialspace=True))
            yield Header(names, delimiter, spaced, end, titles)
        titles += bool(filled)
        widest, after_gap, start = max(widest, filled), not filled, end
