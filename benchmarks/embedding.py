"""The embedder against onnxruntime called directly, on sentences of mixed length.

python benchmarks/embedding.py [--rounds N] [--texts N]
"""

import argparse
import asyncio
import random
from functools import partial
from pathlib import Path

import numpy as np
from racing import race, report_stalls, with_callers

from asynctriton import Server  # Also turns onnxruntime's telemetry off.
from asynctriton.text import embedder
from asynctriton.text.source import fetch, read_tokenizer

SOURCE = "Xenova/all-MiniLM-L6-v2"
OFFLINE_BATCHES = 8, 16, 32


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


async def main(rounds, count):
    direct, texts = Direct(), mixed_texts(count)
    async with Server(models=[embedder(SOURCE, name="minilm")]) as server:
        ours = await server.infer("minilm", {"text": texts[:64]})
        np.testing.assert_allclose(ours["embedding"], direct.embed(texts[:64]), atol=1e-5)
        contenders = {
            "embedder": lambda text: server.infer("minilm", {"text": [text]}),
            "to_thread": lambda text: asyncio.to_thread(direct.embed, [text]),
        }
        offline = {
            f"offline by {size}": partial(asyncio.to_thread, direct.offline, size=size)
            for size in OFFLINE_BATCHES
        }
        await race("1 caller", with_callers(contenders, 1), texts[:24], 5 * rounds)
        await race("64 callers", with_callers(contenders, 64) | offline, texts, rounds)
        await report_stalls(with_callers(contenders, 64), texts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--texts", type=int, default=512)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.rounds, arguments.texts))
