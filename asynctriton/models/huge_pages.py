"""Moves a model's weights onto huge pages, which a run then reads with fewer TLB misses.

numpy asks for them for its large arrays. onnxruntime does not, and has no hook for its allocator.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25  # From Linux 6.1. It changes no contents, so any address is safe to give.


@contextmanager
def on_huge_pages() -> Iterator[None]:
    """Asks for huge pages for the anonymous memory that gets mapped inside the block."""
    size = _size_on_request()
    before = _anonymous_blocks(size) if size else set()
    yield
    if size:
        advise = ctypes.CDLL(None).madvise
        # One at a time, since each holds up other threads' page faults. A refusal does no harm.
        for block in _anonymous_blocks(size) - before:
            advise(ctypes.c_void_p(block * size), ctypes.c_size_t(size), _MADV_COLLAPSE)


def _size_on_request() -> int:
    """The size of a huge page, or 0 unless the system gives them only to those who ask."""
    with suppress(OSError):
        if "[madvise]" in (_SETTINGS / "enabled").read_text():
            return int((_SETTINGS / "hpage_pmd_size").read_text())
    return 0


def _anonymous_blocks(size: int) -> set[int]:
    blocks: set[int] = set()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, access, _, _, _, *file = line.split()
        if access == b"rw-p" and file in ([], [b"[heap]"]):
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            blocks.update(range(-(-start // size), end // size))
    return blocks
