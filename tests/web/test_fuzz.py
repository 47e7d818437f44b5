"""Seeded mutations of good requests: each gets an answer or a 4xx, and never a wrong tensor."""

import gzip
import json
import random
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from web.served import double, in_memory, mirror, tensor

from asynctriton import Spec, model
from asynctriton.web.errors import HttpError
from asynctriton.web.json import MAX_DEPTH, _check_depth
from asynctriton.web.tensors import datatype_named, to_binary

pytestmark = pytest.mark.one_loop
ROUNDS = 1500
PIECES = [
    *(bytes([byte]) for byte in b'[]{}",:\\-0 \0\xff'),
    *b"null true NaN -Infinity 1e999 0.5 -1 18446744073709551616 [] {} \\ud800 \\u0000".split(),
    b"9" * 5000,
    b"\xff\xff\xff\x7f",
]
VALUES = [None, True, -1, 0, 2**63, 10**400, 0.5, float("nan"), "", "\0", [], [[]], [0], {}]


@model(inputs={"text": Spec(str)}, outputs={"embedding": Spec("float32", (1,))}, max_batch_size=2)
def embed(text):
    return {"embedding": np.ones((len(text), 1), np.float32)}


@model(
    inputs={name: Spec(str, optional=True) for name in ("prompt", "messages")},
    outputs={"text": Spec(str)},
)
async def talk(**inputs):
    yield {"text": "hello"}


def binary(name, shape, size):
    return {
        "name": name,
        "datatype": name,
        "shape": shape,
        "parameters": {"binary_data_size": size},
    }


STRINGS = struct.pack("<I2sI", 2, b"hi", 0)
OUTPUTS = [{"name": "INT8", "parameters": {"classification": 2, "binary_data": True}}]
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
SEEDS = {
    "json": (
        "/v2/models/mirror/infer",
        {
            "inputs": [
                tensor([[1.5, 2], [3, 4]], "FP16", "FP16"),
                tensor([["a", "b"]], "BYTES", "BYTES"),
                tensor([[1, -2]], "INT8", "INT8"),
            ],
            "outputs": OUTPUTS,
            "parameters": {"priority": 1, "timeout": 10**9, "a": "b"},
            "id": "x",
        },
        b"",
    ),
    "binary": (
        "/v2/models/mirror/infer",
        {"inputs": [binary("BYTES", [1, 2], 10), binary("BOOL", [1, 1], 1)]},
        STRINGS + b"\1",
    ),
    "generate": ("/v2/models/double/generate", {"x": [1, 2], "parameters": {"a": 1}, "b": 2}, b""),
    "embeddings": ("/v1/embeddings", {"model": "embed", "input": ["a"] * 3, "dimensions": 1}, b""),
    "chat": ("/v1/chat/completions", {"model": "talk", "messages": MESSAGES, "n": 1}, b""),
}


def mutate_value(value, chance):
    if chance.random() < 0.04:
        return chance.choice(VALUES)
    if isinstance(value, dict):
        return {
            key: mutate_value(it, chance) for key, it in value.items() if chance.random() > 0.02
        }
    return [mutate_value(each, chance) for each in value] if isinstance(value, list) else value


def mutate_bytes(data, chance):
    at = chance.randrange(len(data) + 1)
    return data[:at] + chance.choice([b"", *PIECES]) + data[at + chance.randrange(3) :]


@pytest.mark.parametrize("kind", SEEDS)
async def test_no_mutation_of_a_request_is_a_server_error(kind):
    path, seed, tail = SEEDS[kind]
    chance, statuses = random.Random(kind), set()
    async with in_memory(mirror, double, embed, talk) as client:
        for _ in range(ROUNDS):
            head, data = json.dumps(mutate_value(seed, chance)).encode(), tail
            if chance.random() < 0.4:
                head = mutate_bytes(head, chance)
            if tail and chance.random() < 0.5:
                data = mutate_bytes(tail, chance)
            body = head + data
            headers = {"Inference-Header-Content-Length": str(len(head))} if tail else {}
            if chance.random() < 0.05:
                body = mutate_bytes(gzip.compress(body, mtime=0), chance)
                headers["Content-Encoding"] = "gzip"
            response = await client.post(path, content=body, headers=headers)
            assert response.status_code < 500 or response.status_code == 504, (body, response.text)
            statuses.add(response.status_code)
    assert {200, 400} <= statuses


@given(st.lists(st.binary(max_size=9), max_size=6), st.integers(0, 7), st.integers(-3, 3))
def test_binary_strings_are_read_exactly_or_refused(strings, count, extra):
    whole = to_binary(np.array(strings, object))
    data = whole + b"\0" * extra if extra >= 0 else whole[:extra]
    try:
        read = datatype_named("BYTES").from_binary(memoryview(data), count, "x")
    except HttpError:
        assert (data, count) != (whole, len(strings))
    else:
        assert (to_binary(read), len(read)) == (data, count)


@given(st.text('[]{}"\\a'), st.integers(MAX_DEPTH - 2, MAX_DEPTH + 2))
def test_brackets_inside_strings_dont_count_as_depth(text, depth):
    value = text
    for _ in range(depth):
        value = [text, value]
    try:
        _check_depth(json.dumps(value).encode())
    except HttpError:
        assert depth > MAX_DEPTH
    else:
        assert depth <= MAX_DEPTH
