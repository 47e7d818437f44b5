"""Text files, read in blocks of whole lines."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from asynctriton.errors import InvalidArgumentError

BLOCK = 1 << 20
LONGEST_ROW = 16 << 20
UNDECODABLE = "the row has bytes that are not {}; if the file has another encoding, pass --encoding"

# What the "surrogateescape" handler leaves in place of such a byte.
undecoded = re.compile("[\udc80-\udcff]").search


def blocks(path: Path, encoding: str) -> Iterator[tuple[str, float]]:
    """Each block, and the share of the file that has been read. Line ends stay as they are."""
    size = max(path.stat().st_size, 1)
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with path.open(encoding=codec, errors="surrogateescape", newline="") as file:
            while block := file.read(BLOCK):
                rest = file.readline(LONGEST_ROW)
                if len(rest) == LONGEST_ROW:
                    raise InvalidArgumentError(f"{path} has a line over {LONGEST_ROW >> 20} MiB")
                yield block + rest, os.lseek(file.fileno(), 0, os.SEEK_CUR) / size
    except UnicodeError as error:
        raise InvalidArgumentError(f"{path} is not {encoding} text: {error}") from error


def printable(text: str) -> str:
    """The text, with what UTF-8 can't hold written as escapes such as \\xe9."""
    return text.encode(errors="backslashreplace").replace(b"\\udc", b"\\x").decode()
