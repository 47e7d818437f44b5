"""The embedder against onnxruntime called directly, on sentences of mixed length.

python benchmarks/embedding.py [--rounds N] [--texts N]

Contenders take turns, and each rate is the median of its rounds.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from asynctriton import Server  # Also turns onnxruntime's telemetry off.
from asynctriton.text import embedder
from asynctriton.text.source import fetch, read_tokenizer

SOURCE = "Xenova/all-MiniLM-L6-v2"
OFFLINE_BATCHES = 8, 16, 32
TICK = 0.001


class Direct:
    """What one would write without asynctriton: a default session, mean pooling, unit length."""

    def __init__(self):
        import onnxruntime
        from tokenizers import Padding, Truncation

        folder = fetch(SOURCE, ["tokenizer.json", "onnx/model.onnx"])
        tokenizer = read_tokenizer(folder)
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(256)
        self.tokenizer = tokenizer.compile()
        self.session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")

    def embed(self, texts):
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encodings])
        mask = np.array([each.attention_mask for each in encodings])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        vectors = np.einsum("rtw,rt->rw", self.session.run(None, feed)[0], mask.astype("float32"))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def offline(self, texts, size):
        ordered = sorted(texts, key=lambda text: len(self.tokenizer.encode(text)))
        for start in range(0, len(ordered), size):
            self.embed(ordered[start : start + size])


def mixed_texts(count):
    """Mostly single sentences, with some runs of up to eight."""
    sentences = (Path(__file__).parents[1] / "examples/sentences.txt").read_text().splitlines()
    chance = random.Random(0)
    sizes = chance.choices([1, 2, 4, 8], weights=[75, 17, 6, 2], k=count)
    return [" ".join(chance.sample(sentences, size)) for size in sizes]


async def call_all(embed, texts, callers):
    remaining = iter(texts)

    async def caller():
        for text in remaining:
            await embed([text])

    await asyncio.gather(*(caller() for _ in range(callers)))


async def watch_loop(stalls):
    """Records how late a timer fires."""
    while True:
        due = time.perf_counter() + TICK
        await asyncio.sleep(TICK)
        stalls.append(time.perf_counter() - due)


async def main(rounds, count):
    direct, texts = Direct(), mixed_texts(count)
    few = texts[: count // 4]
    rates, stalls = defaultdict(list), defaultdict(list)

    async def timed(name, texts, running):
        await asyncio.sleep(0.05)  # A default session's threads spin on after a run.
        started = time.perf_counter()
        await running
        rates[name].append(len(texts) / (time.perf_counter() - started))

    async with Server(models=[embedder(SOURCE, name="minilm")]) as server:
        contenders = {
            "embedder": lambda text: server.infer("minilm", {"text": text}),
            "to_thread": lambda text: asyncio.to_thread(direct.embed, text),
        }
        ours, theirs = [await embed(texts[:64]) for embed in contenders.values()]
        np.testing.assert_allclose(ours["embedding"], theirs, atol=1e-5)
        for _ in range(rounds):
            for callers, some in (1, few), (64, texts):
                for name, embed in contenders.items():
                    await timed(f"{name}, {callers}", some, call_all(embed, some, callers))
            for size in OFFLINE_BATCHES:
                await timed(
                    f"offline, {size}", texts, asyncio.to_thread(direct.offline, texts, size)
                )
        for name, embed in contenders.items():
            watcher = asyncio.create_task(watch_loop(stalls[name]))
            await call_all(embed, texts, 64)
            watcher.cancel()

    rate = {name: statistics.median(each) for name, each in rates.items()}
    offline = max(rate[f"offline, {size}"] for size in OFFLINE_BATCHES)
    print("Texts a second, by callers or by batch size:")
    for name, each in rates.items():
        print(f"  {name:14} {rate[name]:6.0f}  ({min(each):.0f} to {max(each):.0f})")
    print(f"1 caller:   {rate['embedder, 1'] / rate['to_thread, 1']:.2f} x to_thread")
    print(f"64 callers: {rate['embedder, 64'] / rate['to_thread, 64']:.2f} x to_thread, ", end="")
    print(f"{rate['embedder, 64'] / offline:.0%} of the best offline rate")
    for name, each in stalls.items():
        p50, p99, worst = 1000 * np.percentile(each, [50, 99, 100])
        print(f"Loop stall in ms, {name}: p50 {p50:.1f}, p99 {p99:.1f}, worst {worst:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--texts", type=int, default=512)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.rounds, arguments.texts))
