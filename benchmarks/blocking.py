"""Times the blocking client beside the same server behind anyio's own portal calls."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from anyio.from_thread import start_blocking_portal

from asynctriton import Server, Spec, model
from asynctriton.blocking import Client

TENSORS = {"inputs": {"x": Spec("float32", (-1,))}, "outputs": {"y": Spec("float32", (-1,))}}
SMALL, IMAGE = {"x": np.ones(16, np.float32)}, {"x": np.ones(3 * 224 * 224, np.float32)}
ITEMS = 1000
SECONDS = 0.3


@model(**TENSORS)
def echo(x):
    return {"y": x}


@model(**TENSORS)
def repeat(x):
    for _ in range(ITEMS):
        yield {"y": x}


class PortalClient:
    def __init__(self, server, portal):
        self.server, self.portal = server, portal

    def infer(self, name, inputs):
        return self.portal.call(self.server.infer, name, inputs)

    def stream(self, name, inputs):
        responses = self.server.stream(name, inputs)
        while (response := self.portal.call(anext, responses, None)) is not None:
            yield response


def rate(operation, client, threads):
    def work(deadline):
        done = 0
        while time.perf_counter() < deadline:
            done += operation(client)
        return done

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        return sum(pool.map(work, [start + SECONDS] * threads)) / (time.perf_counter() - start)


WORKLOADS = {
    "infer, 1 thread": (lambda client: len(client.infer("echo", SMALL)), 1),
    "infer, 16 threads": (lambda client: len(client.infer("echo", SMALL)), 16),
    "infer, an image": (lambda client: len(client.infer("echo", IMAGE)), 1),
    "stream": (lambda client: sum(map(len, client.stream("repeat", SMALL))), 1),
}

if __name__ == "__main__":
    with Client(Server(models=[echo, repeat])) as ours, start_blocking_portal() as portal:
        clients = ours, PortalClient(ours.server, portal)
        for name, (operation, threads) in WORKLOADS.items():
            rounds = [[rate(operation, each, threads) for each in clients] for _ in range(3)]
            mine, peers = np.median(rounds, axis=0)
            print(f"{name:18} {mine:9,.0f} responses/s, {mine / peers:.1f}x the portal's")
