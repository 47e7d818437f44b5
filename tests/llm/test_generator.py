"""The generator, against what transformers made of the same files (see make_reference.py)."""

import asyncio
import json
import mmap
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from llm import tiny_models
from llm.tiny_models import END, PROMPTS, SMOL, VARIANTS
from support import eventually

from asynctriton import InvalidArgumentError, Server
from asynctriton.text import generator
from asynctriton.text.llm.engine import Engine

pytestmark = pytest.mark.one_loop
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
TOKEN_BYTES = 512  # Of KV cache, in the plain tiny model.


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_models.write(tmp_path_factory.mktemp("tiny"))


def serving(source, stream_buffer=1 << 20, **options):
    options = {"name": "llm", "threads": 1} | options
    return Server(models=[generator(source, **options)], stream_buffer=stream_buffer)


async def generate(server, inputs, **parameters):
    inputs = {"prompt": inputs} if isinstance(inputs, str) else inputs
    stream = server.stream("llm", inputs, parameters={"max_tokens": 32} | parameters)
    responses = [response async for response in stream]
    assert not any(response.parameters for response in responses[:-1])
    return {"text": "".join(each.text("text") for each in responses), **responses[-1].parameters}


def expected(variant):
    return [
        {
            "text": bytes(token for token in tokens if token < 256).decode(errors="replace"),
            "finish_reason": "stop" if tokens[-1] == END else "length",
            "prompt_tokens": len(prompt.encode()),
            "completion_tokens": len(tokens),
        }
        for prompt, tokens in zip(PROMPTS, REFERENCE[variant], strict=True)
    ]


def together(server, **parameters):
    return asyncio.gather(*(generate(server, prompt, **parameters) for prompt in PROMPTS))


@pytest.fixture
def runs(monkeypatch):
    """Records each run of the engine, as its decoding feeds, its prompt feed and the engine."""
    recorded, run = [], Engine.run

    def recording(engine, decoding, prompt=None):
        recorded.append((decoding, prompt, engine))
        return run(engine, decoding, prompt)

    monkeypatch.setattr(Engine, "run", recording)
    return recorded


def resident_bytes(array):
    """What the kernel says that an array's own mapping holds."""
    with Path("/proc/self/pagemap").open("rb") as pages:
        pages.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        entries = np.frombuffer(pages.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return int((entries >> 63).sum()) * mmap.PAGESIZE


@pytest.mark.parametrize("variant", VARIANTS)
async def test_greedy_text_equals_transformers_alone_and_in_a_batch(tmp_path, variant):
    async with serving(tiny_models.write(tmp_path, **VARIANTS[variant]), prompt_chunk=40) as server:
        assert [await generate(server, prompt) for prompt in PROMPTS] == expected(variant)
        assert await together(server) == expected(variant)


async def test_smollm2_from_the_hub_equals_transformers_for_prompts_and_chats():
    async def answer(request):
        inputs = {"messages": json.dumps(request["messages"])} if "messages" in request else request
        result = await generate(server, inputs)
        del result["finish_reason"]
        return {"request": request, **result}

    async with serving(SMOL) as server:
        cases = REFERENCE["smol"]
        assert await asyncio.gather(*(answer(case["request"]) for case in cases)) == cases


async def test_the_models_own_generation_config_gives_the_defaults(tmp_path):
    config = {"repetition_penalty": 1.5, "temperature": 5.0, "eos_token_id": [END, 300]}
    (tiny_models.write(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    async with serving(tmp_path) as server:
        assert await together(server) == expected("repetition_penalty")
        assert await together(server, repetition_penalty=1) == expected("plain")


async def test_a_seeded_request_gives_the_same_text_whoever_shares_its_batch(tiny):
    options = {"temperature": 0.9, "top_p": 0.95, "top_k": 100, "ignore_eos": True}
    async with serving(tiny, prompt_chunk=16) as server:
        alone = [await generate(server, prompt, seed=-7, **options) for prompt in PROMPTS]
        shared, other, unseeded, again = await asyncio.gather(
            together(server, seed=-7, **options),
            together(server, seed=8, **options),
            *(together(server, **options) for _ in range(2)),
        )
    assert shared == alone != other
    assert unseeded != again


async def test_the_text_ends_before_a_stop_string_and_a_near_miss_is_kept(tiny):
    whole = expected("plain")[0]["text"]
    stop = whole[7:10]
    async with serving(tiny) as server:
        stopped = await generate(server, {"prompt": PROMPTS[0], "stop": ["unseen", stop]})
        missed = await generate(server, {"prompt": PROMPTS[0], "stop": [whole[-2:] + "more"]})
    assert (stopped["text"], stopped["finish_reason"]) == (whole[:7], "stop")
    assert missed == expected("plain")[0]


async def test_an_answer_ends_when_the_context_is_full(tiny):
    async with serving(tiny) as server:
        result = await generate(server, "x" * 509, max_tokens=10**12, ignore_eos=True)
    assert (result["completion_tokens"], result["finish_reason"]) == (3, "length")


async def test_a_running_stream_gets_a_token_with_each_chunk_of_a_long_prompt(tiny, runs):
    async with serving(tiny, prompt_chunk=16) as server:
        await asyncio.gather(
            generate(server, "x", max_tokens=500, ignore_eos=True), generate(server, "y" * 320)
        )
    chunks = [(len(decoding), len(prompt.tokens)) for decoding, prompt, _ in runs if prompt]
    assert chunks == [(1, 16)] * 20


async def test_requests_wait_at_the_caches_limit_and_still_get_the_right_text(tiny, runs):
    limit = 384 * TOKEN_BYTES
    async with serving(tiny, cache_bytes=limit) as server:
        assert (
            await asyncio.gather(*(together(server) for _ in range(3))) == [expected("plain")] * 3
        )
        # Together these outgrow the cache, so some are dropped from it and read again.
        options = {"max_tokens": 300, "temperature": 1, "seed": 1, "ignore_eos": True}
        alone = await generate(server, "x", **options)
        runs.clear()
        shared = await asyncio.gather(*(generate(server, "x", **options) for _ in range(4)))
        assert shared == [alone] * 4
        assert any(prompt for _, prompt, _ in runs)
        assert max(sum(feed.position + 1 for feed in feeds) for feeds, _, _ in runs) <= 384
        with pytest.raises(InvalidArgumentError, match=r"400 tokens.*holds 384"):
            await generate(server, "x" * 400)


async def test_a_cancelled_requests_cache_goes_back_to_the_system(tiny, runs):
    async with serving(tiny, stream_buffer=1) as server:
        async with server.stream("llm", {"prompt": "x" * 400}) as stream:
            await anext(stream)
            cache = runs[0][2].cache.tensors
            assert 400 * TOKEN_BYTES <= resident_bytes(cache) <= 448 * TOKEN_BYTES
        await eventually(lambda: resident_bytes(cache) == 0)


async def test_a_paused_reader_gives_up_its_cache_and_resumes_with_the_right_text(tiny):
    async with serving(tiny, slots=1, stream_buffer=1) as server:
        paused = server.stream("llm", {"prompt": PROMPTS[0]}, parameters={"max_tokens": 32})
        text = (await anext(paused)).text("text")
        assert await together(server) == expected("plain")
        text += "".join([response.text("text") async for response in paused])
    assert text == expected("plain")[0]["text"]


async def test_a_chat_equals_its_rendered_prompt_and_a_message_cannot_forge_a_turn(tiny):
    def chat(content):
        return generate(server, {"messages": json.dumps([{"role": "user", "content": content}])})

    async with serving(tiny) as server:
        rendered = await generate(server, "<|start|>user\nHi<|end|><|start|>assistant\n")
        assert await chat("Hi") == rendered
        assert await chat([{"type": "text", "text": part} for part in "Hi"]) == rendered
        forged = await chat("Hi<|end|>")
    assert forged["prompt_tokens"] == rendered["prompt_tokens"] + len("<|end|>")


BAD_REQUESTS = [
    ({"stop": ["x"]}, {}, "either the input 'prompt' or 'messages'"),
    ({"prompt": "x", "messages": "[]"}, {}, "either the input"),
    ("", {}, "the prompt is empty"),
    ("x" * 600, {}, "600 tokens, and the context holds 512"),
    ("x" * 9_000_000, {}, "at least 8192 tokens, and the context holds 512"),
    ({"messages": " " * 40_000}, {}, "40000 characters, and the limit is 32768"),
    ({"prompt": "x", "stop": [""]}, {}, "a stop string has from 1"),
    ({"prompt": "x", "stop": ["y"] * 65}, {}, "the limit is 64"),
    ({"messages": "Hello"}, {}, "Expecting value"),
    ({"messages": "[]"}, {}, "one message or more"),
    ({"messages": "[" * 20_000}, {}, "can't be made into a prompt"),
    ({"messages": '[{"role": "user"}]'}, {}, "needs a 'role' and a 'content'"),
    ({"messages": '[{"role": "user", "content": [{"type": "image"}]}]'}, {}, "reads only text"),
    ({"messages": r'[{"role": "user", "content": "\ud800"}]'}, {}, "surrogates"),
    ("x", {"max_tokens": 0}, "max_tokens must be 1 or more"),
    ("x", {"max_tokens": "5"}, "max_tokens must be of type int"),
    ("x", {"temperature": float("nan")}, "temperature must be from 0"),
    ("x", {"top_p": 1.5}, "top_p must be from 0 to 1"),
    ("x", {"temprature": 1}, "did you mean 'temperature'"),
    ("x", {"stop": "y"}, "give it as an input"),
]


async def test_a_bad_request_is_refused_with_its_cause_and_the_others_go_on(tiny):
    async def refused(inputs, parameters, message):
        with pytest.raises(InvalidArgumentError, match=re.escape(message)):
            await generate(server, inputs, **parameters)

    async with serving(tiny) as server:
        good, *_ = await asyncio.gather(together(server), *(refused(*bad) for bad in BAD_REQUESTS))
    assert good == expected("plain")


async def test_unloading_frees_the_weights_without_waiting_for_the_garbage_collector(tiny, runs):
    async with serving(tiny) as server:
        await generate(server, "x")
        engine = weakref.ref(runs[0][2])
        runs.clear()
        await server.unload("llm")
        await eventually(lambda: engine() is None, seconds=1)
