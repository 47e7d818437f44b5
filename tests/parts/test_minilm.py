"""The embedder on the real MiniLM, against vectors that sentence-transformers gave."""

import asyncio
import json
import os
import runpy
import sys

import numpy as np
import pytest
from parts.texts import AWKWARD, SENTENCES
from support import ROOT, run_python

from asynctriton import InvalidArgumentError, Server, Spec
from asynctriton.text import embedder

pytestmark = pytest.mark.one_loop
REFERENCE = json.loads((ROOT / "tests/parts/reference.json").read_text())


@pytest.fixture(scope="module")
def minilm():
    return embedder("Xenova/all-MiniLM-L6-v2")


def test_the_model_is_named_as_its_source_ends_and_states_its_width(minilm):
    assert minilm.name == "all-MiniLM-L6-v2"
    assert minilm.outputs == {"embedding": Spec("float32", (384,))}


async def test_vectors_and_token_counts_match_sentence_transformers(minilm):
    async with Server(models=[minilm]) as server:
        requests = (server.infer(minilm.name, {"text": [text]}) for text in AWKWARD.values())
        responses = await asyncio.gather(*requests)
    for name, response in zip(AWKWARD, responses, strict=True):
        expected = REFERENCE[name]
        np.testing.assert_allclose(response["embedding"], [expected["vector"]], atol=2e-5)
        assert response.parameters == {"prompt_tokens": expected["tokens"]}, name


async def test_a_vector_does_not_depend_on_its_batch_mates(minilm):
    texts = [*SENTENCES[15:30], AWKWARD["over-long"], ""]
    async with Server(models=[minilm]) as server:
        together = await server.infer(minilm.name, {"text": texts})
        alone = [await server.infer(minilm.name, {"text": text}) for text in texts]
    expected = np.concatenate([each["embedding"] for each in alone])
    np.testing.assert_allclose(together["embedding"], expected, atol=1e-6)
    assert together.parameters["prompt_tokens"] == sum(
        each.parameters["prompt_tokens"] for each in alone
    )


async def test_text_that_is_not_utf8_fails_alone(minilm):
    async with Server(models=[minilm]) as server:
        requests = (server.infer(minilm.name, {"text": [each]}) for each in ["a", b"\xff", "a"])
        before, failed, after = await asyncio.gather(*requests, return_exceptions=True)
    assert isinstance(failed, InvalidArgumentError)
    np.testing.assert_allclose(before["embedding"], after["embedding"], atol=1e-6)


def test_the_example_pairs_paraphrases(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["similar_sentences.py"])
    runpy.run_path(ROOT / "examples/similar_sentences.py", run_name="__main__")
    _, *pairs, rate = capsys.readouterr().out.splitlines()
    # The file opens with ten pairs of paraphrases.
    found = [SENTENCES.index(line[8:]) // 2 for line in pairs]
    assert len(found) == 10
    assert found[::2] == found[1::2]
    assert rate.startswith(f"Embedded {len(SENTENCES)} sentences")


def test_the_hub_is_reached_with_a_timeout_that_stands_for_never(tmp_path):
    code = """
        from asynctriton.text.source import fetch, read_json

        folder = fetch("Xenova/all-MiniLM-L6-v2", ["*.json"])  # Several, so that it connects anew.
        print(read_json(folder / "config.json")["hidden_size"])
    """
    settings = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": str(10**9)}
    result = run_python(code, env=os.environ | settings)
    assert result.stdout == "384\n", result.stderr
