"""The KV cache: a row of address space for each request, with memory only where it has tokens."""

import mmap

import numpy as np

from asynctriton.errors import InvalidArgumentError
from asynctriton.text.llm.architecture import Architecture

BLOCK = 64
"""Memory is counted in blocks of this many tokens, since the system hands it out in pages."""


class Cache:
    def __init__(self, architecture: Architecture, rows: int, memory: int) -> None:
        layers, heads, width = architecture.layers, architecture.kv_heads, architecture.head_width
        self.token_bytes = layers * 2 * heads * width * 4
        self.blocks = memory // (BLOCK * self.token_bytes)
        if self.blocks < 1:
            raise InvalidArgumentError(
                f"cache_bytes is {memory}, and this model needs {BLOCK * self.token_bytes} or more"
            )
        self.context = min(architecture.context, self.blocks * BLOCK)
        # Attention wants room for one token more, even in an idle row. Rows start on a page.
        page = mmap.PAGESIZE // 4
        self.capacity = (self.context // page + 1) * page
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_NORESERVE
        self._memory = mmap.mmap(-1, rows * self.capacity * self.token_bytes, flags)
        self._memory.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page would make one token cost 2 MiB.
        self.tensors = np.frombuffer(self._memory, np.float32).reshape(
            layers * 2, rows, heads, self.capacity, width
        )

    def clear(self, row: int) -> None:
        """Gives a row's memory back to the system."""
        tensor_bytes, row_bytes = self.tensors.strides[:2]
        for start in range(row * row_bytes, len(self._memory), tensor_bytes):
            self._memory.madvise(mmap.MADV_DONTNEED, start, row_bytes)
