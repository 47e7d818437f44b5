"""Mixes every interface with cancels, timeouts, reloads, errors, killed workers and dropped
connections. It checks every answer, and that memory, threads and descriptors stay flat."""

import argparse
import asyncio
import collections
import gc
import json
import logging
import os
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import soak_models as models

import asynctriton
from asynctriton import InternalError, Server, Tracing, TritonError
from asynctriton.blocking import Client
from asynctriton.web import App, serve

USERS, ROUNDS, PATIENCE = 12, 6, 60


class User:
    def __init__(self, server, client, address, seed):
        self.server, self.client, self.address = server, client, address
        self.random = random.Random(seed)

    def pick_doubler(self):
        return self.random.choice([each.name for each in models.DOUBLERS] + ["folder"])

    def pick_rows(self, widths=(1, 3, 100, 20_000)):
        shape = self.random.randint(1, 3), self.random.choice(widths)
        return np.full(shape, self.random.randrange(40))

    def check(self, name, x, outcome):
        if not isinstance(outcome, TritonError):
            assert x[0, 0] != models.UNLUCKY and np.array_equal(outcome["y"], 2 * x), (name, x)
        elif name != "in_worker" or "worker" not in str(outcome):  # Another user killed it.
            assert x[0, 0] == models.UNLUCKY and "unlucky" in str(outcome), outcome

    async def outcome(self, call):
        try:
            return await call
        except TritonError as error:
            return error

    async def infer(self):
        name, x = self.pick_doubler(), self.pick_rows()
        keywords = self.random.choice([{}, {"timeout": 0.002}, {"trace": Tracing(repr)}])
        with suppress(TimeoutError):
            self.check(name, x, await self.outcome(self.server.infer(name, {"x": x}, **keywords)))

    async def blocking(self):
        name, x = self.pick_doubler(), self.pick_rows()
        call = asyncio.to_thread(self.client.infer, name, {"x": x})
        self.check(name, x, await self.outcome(call))

    async def map(self):
        name, rows = self.pick_doubler(), [self.pick_rows((1, 3)) for _ in range(20)]
        ordered = self.random.random() < 0.5
        requests, seen = ({"x": x} for x in rows), set()
        async for each in self.server.map(name, requests, ordered=ordered, return_exceptions=True):
            self.check(name, rows[each.position], each)
            seen.add(each.position)
        assert len(seen) == len(rows)

    async def stream(self):
        name, n = self.random.choice(models.COUNTERS).name, self.random.choice([0, 5, 14, 10**9])
        seen = 0
        try:
            async for response in self.server.stream(name, {"n": n}):
                assert response["i"] == seen
                if (seen := seen + 1) == 50:
                    return
        except InternalError as error:
            assert "unlucky" in str(error) and seen == models.UNLUCKY
        else:
            assert seen == n != 14

    async def sequence(self):
        async with self.server.sequence("total") as sequence:
            for n in range(1, 5):
                assert (await sequence.infer({"x": n}))["sum"] == n * (n + 1) // 2

    async def http(self):
        name, x = self.pick_doubler(), self.pick_rows((1, 3))
        tensor = {"name": "x", "datatype": "INT64", "shape": x.shape, "data": x.ravel().tolist()}
        body = json.loads(await self.post(f"{name}/infer", {"inputs": [tensor]}, -1))
        if "error" in body:
            assert x[0, 0] == models.UNLUCKY or name == "in_worker", body
        else:
            [y] = body["outputs"]
            self.check(name, x, {"y": np.reshape(y["data"], y["shape"])})

    async def dropped_connection(self):
        name = self.random.choice(models.COUNTERS).name
        await self.post(f"{name}/generate_stream", {"n": 10**9}, 200)

    async def post(self, path, content, size):
        reader, writer = await asyncio.open_connection(self.address.hostname, self.address.port)
        try:
            body = json.dumps(content)
            head = f"POST /v2/models/{path} HTTP/1.1\r\nHost: {self.address.netloc}\r\n"
            head += "Connection: close\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            assert (await reader.readuntil(b"\r\n\r\n")).split()[1] in (b"200", b"500", b"503")
            return await reader.read(size)
        finally:
            writer.close()

    async def reload(self):
        await self.server.load(self.random.choice(models.RELOADED))

    async def kill_worker(self):
        killed = await self.outcome(self.server.infer("in_worker", {"x": models.DEADLY}))
        assert isinstance(killed, TritonError)

    async def run(self, deadline, counts):
        often = [
            self.infer,
            self.infer,
            self.blocking,
            self.map,
            self.stream,
            self.sequence,
            self.http,
        ]
        actions = [*often, self.dropped_connection, self.reload, self.kill_worker]
        weights = [100] * len(often) + [20, 3, 1]
        while time.monotonic() < deadline:
            [action] = self.random.choices(actions, weights)
            is_cut_short = self.random.random() < 0.2
            limit = asyncio.timeout(self.random.random() / 200 if is_cut_short else PATIENCE)
            try:
                async with limit:
                    await action()
            except TimeoutError:
                assert is_cut_short, f"{action.__name__} hung"
            counts["cancelled" if limit.expired() else action.__name__] += 1


async def resources(server):
    """MiB, threads and descriptors, once every request has ended."""
    async with asyncio.timeout(PATIENCE):
        while any(asynctriton.live_objects()[kind] for kind in ("requests", "jobs", "traces")):
            await asyncio.sleep(0.05)
            gc.collect()
    await asyncio.sleep(0.2)
    gc.collect()
    server.pool.trim()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads, descriptors = (len([*Path("/proc/self", each).iterdir()]) for each in ("task", "fd"))
    return pages * os.sysconf("SC_PAGE_SIZE") >> 20, threads, descriptors


async def soak(repository, seconds, seed):
    in_code = [*models.DOUBLERS, *models.COUNTERS, models.same, models.total]
    limits = {"max_in_flight": 8, "stream_buffer": 1 << 16, "response_cache": 1 << 20}
    server = Server(repository, models=in_code, **limits)
    addresses = asyncio.Queue()
    counts, history = collections.Counter(), []
    async with asyncio.TaskGroup() as group:
        serving = group.create_task(serve(App(server), port=0, on_ready=addresses.put))
        address = urlsplit(await addresses.get())
        client = await asyncio.to_thread(Client(server).start)
        users = [User(server, client, address, f"{seed} {n}") for n in range(USERS)]
        for _ in range(ROUNDS):
            deadline = time.monotonic() + seconds / ROUNDS
            await asyncio.gather(*(user.run(deadline, counts) for user in users))
            history.append(await resources(server))
            print(counts.total(), "actions; MiB, threads, descriptors:", history[-1], flush=True)
        await asyncio.to_thread(client.close)
        serving.cancel()
    print(dict(counts))
    growth = np.subtract(history[-1], np.max(history[: ROUNDS // 2], axis=0))
    assert (growth <= (16, 4, 4)).all(), f"MiB, threads and descriptors grew by {growth}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as repository:
        (version := Path(repository, "folder", "1")).mkdir(parents=True)
        (version / "model.py").write_text(models.MODEL_PY)
        (version.parent / "config.pbtxt").write_text(models.CONFIG)
        logging.getLogger("asynctriton").setLevel(logging.CRITICAL)  # The failures are on purpose.
        logging.getLogger("asyncio").setLevel(logging.ERROR)  # So are the dropped connections.
        asyncio.run(soak(repository, arguments.seconds, arguments.seed))
    gc.collect()
    assert not any(asynctriton.live_objects().values()), asynctriton.live_objects()
    print("no wrong answer, hang or leak")


if __name__ == "__main__":
    main()
