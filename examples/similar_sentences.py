"""Embeds sentences concurrently, then prints the nearest pairs and the rate.

python examples/similar_sentences.py [FILE]    # One sentence on each line.
"""

import argparse
import asyncio
import time
from pathlib import Path

import numpy as np

from asynctriton import Server
from asynctriton.text import embedder

PAIRS = 5


async def main(sentences):
    minilm = embedder("Xenova/all-MiniLM-L6-v2", name="minilm", warmup=1)
    async with Server(models=[minilm]) as server:
        started = time.perf_counter()
        # One request for each sentence, as from separate users. Triton batches them.
        requests = (server.infer("minilm", {"text": [sentence]}) for sentence in sentences)
        responses = await asyncio.gather(*requests)
        seconds = time.perf_counter() - started

    vectors = np.concatenate([response["embedding"] for response in responses])
    print("Nearest pairs, by cosine:")
    for cosine, first, second in sorted(nearest_later(vectors), reverse=True)[:PAIRS]:
        print(f"  {cosine:.2f}  {sentences[first]}\n        {sentences[second]}")
    count = len(sentences)
    print(f"Embedded {count} sentences in {seconds:.2f} s: {count / seconds:.0f} a second")


def nearest_later(vectors):
    """Pairs each unit vector with the most similar one after it."""
    for row in range(len(vectors) - 1):
        cosines = vectors[row + 1 :] @ vectors[row]
        yield cosines.max(), row, row + 1 + cosines.argmax()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "file", nargs="?", type=Path, default=Path(__file__).parent / "sentences.txt"
    )
    lines = parser.parse_args().file.read_text("utf-8-sig").splitlines()
    sentences = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if len(sentences) < 2:
        parser.error("the file needs at least two different sentences")
    asyncio.run(main(sentences))
