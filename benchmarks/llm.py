"""Times `asynctriton.text.generator` beside its peers, with float32 weights and greedy decoding.

python benchmarks/llm.py busy [--transformers PYTHON] [--llama-cpp LLAMA_SERVER F32_GGUF]
python benchmarks/llm.py arrivals    # beside static batches on the same engine
python benchmarks/llm.py single      # beside a bare loop on the same engine
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from asynctriton import Server
from asynctriton.text import generator
from asynctriton.text.llm.batch import Batch, Tokens
from asynctriton.text.llm.engine import Engine, Feed
from asynctriton.text.source import fetch, read_tokenizer

SLOTS = 16


class Job(NamedTuple):
    prompt: str
    ids: list[int]
    length: int
    arrival: float


def make_jobs(folder, count, rate, seed):
    """Passages of Python's manual. Lengths are log-normal, and arrivals are a Poisson process."""
    tokenizer, random = read_tokenizer(folder).compile(), np.random.default_rng(seed)
    words = topics["specialnames"].split()
    sizes = np.clip(random.lognormal(np.log([28, 48]), 0.8, (count, 2)), 4, 256).astype(int)
    arrivals = np.cumsum(random.exponential(1 / rate, count))
    for (size, length), arrival in zip(sizes, arrivals - arrivals[0], strict=True):
        start = random.integers(len(words) - size)
        prompt = " ".join(words[start : start + size])
        yield Job(prompt, list(tokenizer.encode(prompt).ids), int(length), float(arrival))


async def serve(server, jobs):
    """The seconds for all jobs, and each one's seconds to its first token."""
    start = time.perf_counter()

    async def run(job):
        await asyncio.sleep(job.arrival)
        first = None
        parameters = {"max_tokens": job.length, "temperature": 0, "ignore_eos": True}
        async for response in server.stream("llm", {"prompt": job.prompt}, parameters=parameters):
            first = first or time.perf_counter() - start - job.arrival
            response.text("text")
        assert response.parameters["completion_tokens"] == job.length
        return first

    waits = await asyncio.gather(*map(run, jobs))
    return time.perf_counter() - start, waits


def static_batches(engine, jobs, *, shrink):
    """Whoever has arrived forms a batch, and nobody joins it until its longest answer ends.

    Finished rows keep running, as in transformers' `generate`, unless the batch may shrink.
    """
    batch, waiting, waits = Batch(engine, prompt_chunk=4096), list(jobs), []
    start = time.perf_counter()
    while waiting:
        time.sleep(max(0, start + waiting[0].arrival - time.perf_counter()))
        now = time.perf_counter() - start
        group = [job for job in waiting[:SLOTS] if job.arrival <= now]
        del waiting[: len(group)]
        longest = max(job.length for job in group)
        active = [
            Tokens(list(job.ids), len(job.ids) + (job.length if shrink else longest))
            for job in group
        ]
        while active:
            for tokens, logits in batch.step(active).items():
                tokens.ids.append(int(logits.argmax()))
                if len(tokens.ids) == tokens.limit:
                    batch.drop(tokens)
                    active.remove(tokens)
            waits += [time.perf_counter() - start - job.arrival for job in group]
            group = []
    return time.perf_counter() - start, waits


def bare_loop(engine, job):
    start, position, tokens = time.perf_counter(), len(job.ids), job.ids
    logits = engine.run([], Feed(0, 0, tokens))
    for step in range(job.length - 1):
        logits = engine.run([Feed(0, position + step, [int(logits.argmax())])])
    return time.perf_counter() - start


def report(name, jobs, seconds, waits=()):
    line = f"{name:28}{sum(job.length for job in jobs) / seconds:8.1f} tokens/s"
    if waits:
        line += f"   first token: mean {statistics.mean(waits):.2f} s, worst {max(waits):.2f} s"
    print(line, flush=True)


async def busy(server, folder, jobs, options):
    jobs = [job._replace(arrival=0) for job in jobs]
    report("asynctriton", jobs, (await serve(server, jobs))[0])
    peers = []
    if options.llama_cpp:
        peers.append((sys.executable, "llama_cpp", *options.llama_cpp))
    if options.transformers:
        peers.append((options.transformers, "transformers_continuous", folder))
        peers.append((options.transformers, "transformers_generate", folder))
    work = json.dumps([[(job.ids, job.length) for job in jobs], SLOTS])
    for python, peer, *arguments in peers:
        command = [python, Path(__file__).with_name("llm_peers.py"), peer, *arguments]
        output = subprocess.check_output(command, input=work, text=True)
        report(peer, jobs, float(output.split()[-1]))
        # A shared machine's speed drifts, so each peer has a run of ours on either side.
        report("asynctriton", jobs, (await serve(server, jobs))[0])


async def arrivals(server, folder, jobs, options):
    engine = Engine(folder, rows=SLOTS, cache_bytes=2 << 30)
    bare_loop(engine, jobs[0]._replace(length=2))
    report("asynctriton", jobs, *await serve(server, jobs))
    report("static batches", jobs, *static_batches(engine, jobs, shrink=False))
    report("static batches that shrink", jobs, *static_batches(engine, jobs, shrink=True))


async def single(server, folder, jobs, options):
    engine = Engine(folder, rows=SLOTS, cache_bytes=2 << 30)
    bare_loop(engine, jobs[0]._replace(length=2))
    ours = bare = 0
    for job in jobs:
        ours += (await serve(server, [job._replace(arrival=0)]))[0]
        bare += bare_loop(engine, job)
    report("asynctriton", jobs, ours)
    report("bare loop", jobs, bare)


async def main():
    workloads = {each.__name__: each for each in (busy, arrivals, single)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--rate", type=float, default=4, help="arrivals a second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transformers", metavar="PYTHON", help="with torch and transformers")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("LLAMA_SERVER", "F32_GGUF"))
    options = parser.parse_args()
    folder = fetch(options.source, ["*.json", "model*.safetensors"])
    jobs = list(make_jobs(folder, options.requests, options.rate, options.seed))
    async with Server(models=[generator(folder, name="llm", slots=SLOTS)]) as server:
        await serve(server, [jobs[0]._replace(length=2)])
        await workloads[options.workload](server, folder, jobs, options)


if __name__ == "__main__":
    asyncio.run(main())
