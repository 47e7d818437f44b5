"""Random use of the pool from several threads, beside a plain account of what it should hold."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

THREADS = 4


def capacity_for(size):
    return min(c for power in range(4, 30) for n in (4, 5, 6, 7) if (c := n << power) >= size)


class Account:
    def __init__(self):
        self.lock = threading.Lock()
        self.spans = {}  # By address: the end, and the device.
        self.taken = Counter()

    def add(self, address, size, device):
        with self.lock:
            end = address + capacity_for(size)
            assert not any(
                start < end and address < stop for start, (stop, _) in self.spans.items()
            )
            self.spans[address] = end, device
            self.taken[device] += 1

    def remove(self, address):
        with self.lock:
            del self.spans[address]

    def in_use(self, device):
        return sum(stop - start for start, (stop, on) in self.spans.items() if on == device)


def churn(pool, devices, seed, steps, consume=None):
    """`consume(buffer)` queues a stranger's work on a pinned or GPU buffer that is about to go."""
    account = Account()
    before = pool.stats()["cpu"]

    def work(thread):
        choices, held = random.Random(seed * THREADS + thread), []
        for _ in range(steps):
            action = choices.random()
            if action < 0.5 or not held:
                size, device = (
                    int(2 ** choices.uniform(6, 9 + 9 * (action < 0.1))),
                    choices.choice(devices),
                )
                buffer = pool.empty(size, np.uint8, device)
                address = buffer.ctypes.data if isinstance(buffer, np.ndarray) else buffer._address
                account.add(address, size, device)
                held.append([address, device, buffer])
                del buffer
            elif action < 0.65:  # From here on, only a consumer holds it.
                entry = choices.choice(held)
                if hasattr(entry[2], "__dlpack__"):
                    if consume and entry[1] != "cpu":
                        consume(entry[2])
                    entry[2] = entry[2].__dlpack__()
                del entry
            elif action < 0.98:
                index = choices.randrange(len(held))
                account.remove(held[index][0])
                del held[index]
            else:
                pool.trim()
        return held

    with ThreadPoolExecutor(THREADS) as threads:
        held = list(threads.map(work, range(THREADS)))
    for device in devices:
        stats, base = pool.stats()[device], before.in_use * (device == "cpu")
        assert stats.peak >= stats.in_use == base + account.in_use(device)
        assert stats.hits + stats.misses == account.taken[device]
        assert stats.hits > 0
    for each in held:
        each.clear()
    pool.trim()
    for device in devices:
        stats = pool.stats()[device]
        assert (stats.in_use, stats.cached) == (before.in_use * (device == "cpu"), 0)
