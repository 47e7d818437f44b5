"""OpenAI's own client against `serve`."""

import json
from contextlib import asynccontextmanager

import numpy as np
import openai
import pytest
from llm import tiny_models
from web.served import Held, double, listening

from asynctriton import Server, Spec, model
from asynctriton.text import embedder, generator

pytestmark = [
    pytest.mark.one_loop,
    # The client marks /v1/completions so.
    pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"),
]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße"}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return generator(tiny_models.write(tmp_path_factory.mktemp("llm") / "tiny"))


@asynccontextmanager
async def client_for(server, **settings):
    async with (
        listening(server, **settings) as port,
        openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="key",
            max_retries=0,
        ) as client,
    ):
        yield client


async def from_library(server, inputs, **parameters):
    responses = [each async for each in server.stream("tiny", inputs, parameters=parameters)]
    return "".join(each.text("text") for each in responses), responses[-1].parameters


async def test_embeddings_equal_the_librarys_as_floats_and_as_base64():
    texts = [f"Sentence number {number}" + " more" * number for number in range(10)]
    server = Server(models=[embedder("Xenova/all-MiniLM-L6-v2", name="mini", max_batch_size=4)])
    async with client_for(server) as client:
        direct = [await server.infer("mini", {"text": [text]}) for text in texts]
        expected = np.concatenate([each["embedding"] for each in direct])
        tokens = sum(each.parameters["prompt_tokens"] for each in direct)
        for options in {"encoding_format": "float"}, {"dimensions": 384, "user": "me"}:
            answer = await client.embeddings.create(model="mini", input=texts, **options)
            np.testing.assert_allclose([it.embedding for it in answer.data], expected, atol=1e-5)
            assert [it.index for it in answer.data] == list(range(10))
            assert answer.usage.prompt_tokens == answer.usage.total_tokens == tokens
        one = await client.embeddings.create(model="mini", input=texts[0], encoding_format="float")
        np.testing.assert_array_equal(np.float32(one.data[0].embedding), expected[0])

        for field, value in [("dimensions", 64), ("input", [[1, 2]]), ("input", [])]:
            with pytest.raises(openai.BadRequestError) as refusal:
                await client.embeddings.create(**{"model": "mini", "input": "a", field: value})
            assert refusal.value.param == field


async def test_chat_equals_the_library_streamed_or_not(tiny):
    async with client_for(server := Server(models=[tiny])) as client:
        sampling = {"seed": 3, "temperature": 0.7, "top_p": 0.9}
        inputs = {"messages": json.dumps(MESSAGES)}
        text, end = await from_library(server, inputs, max_tokens=20, **sampling)
        asked = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 20, **sampling}

        whole = await client.chat.completions.create(**asked)
        [choice] = whole.choices
        assert (choice.message.content, choice.finish_reason) == (text, end["finish_reason"])
        assert whole.usage.completion_tokens == end["completion_tokens"]
        assert whole.usage.total_tokens == end["prompt_tokens"] + end["completion_tokens"]

        stream = await client.chat.completions.create(
            **asked, stream=True, stream_options={"include_usage": True}
        )
        *chunks, last = [chunk async for chunk in stream]
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == text
        assert chunks[0].choices[0].delta.role == "assistant"
        assert chunks[-1].choices[0].finish_reason == end["finish_reason"]
        assert (last.choices, last.usage) == ([], whole.usage)

        # The usual loop sends the answer back as it came.
        history = [*MESSAGES, choice.message.model_dump(), {"role": "user", "content": "More"}]
        again = await client.chat.completions.create(**asked | {"messages": history})
        assert again.usage.prompt_tokens > whole.usage.prompt_tokens


async def test_completions_take_several_prompts_and_stop_strings(tiny):
    async with client_for(server := Server(models=[tiny])) as client:
        prompts = ["One", "Two"]
        direct = [
            await from_library(server, {"prompt": each}, max_tokens=16, temperature=0)
            for each in prompts
        ]
        texts = [text for text, _ in direct]
        whole = await client.completions.create(model="tiny", prompt=prompts, temperature=0)
        assert [choice.text for choice in whole.choices] == texts
        assert whole.usage.prompt_tokens == sum(end["prompt_tokens"] for _, end in direct)

        pieces = ["", ""]
        asked = {"model": "tiny", "prompt": prompts, "temperature": 0, "stream": True}
        async for chunk in await client.completions.create(**asked):
            pieces[chunk.choices[0].index] += chunk.choices[0].text
        assert pieces == texts

        stop = texts[0][5]
        cut = await client.completions.create(model="tiny", prompt="One", temperature=0, stop=stop)
        assert cut.choices[0].text == texts[0].partition(stop)[0]
        assert cut.choices[0].finish_reason == "stop"


async def test_a_field_that_would_change_the_answer_is_refused_by_name(tiny):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    refused = {
        "n": 2,
        "frequency_penalty": 0.5,
        "presence_penalty": -1,
        "logit_bias": {"5": 100},
        "logprobs": True,
        "response_format": {"type": "json_object"},
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "required",
        "made_up": 1,
        "messages": [{"role": "user", "content": [image]}],
    }
    neutral = {"n": 1, "frequency_penalty": 0.0, "tools": [], "logprobs": None, "user": "me"}
    asked = {"model": "tiny", "messages": MESSAGES, "max_tokens": 1}
    async with client_for(Server(models=[tiny])) as client:
        for field, value in refused.items():
            with pytest.raises(openai.BadRequestError, match=field) as refusal:
                await client.chat.completions.create(**asked, extra_body={field: value})
            assert (refusal.value.param, refusal.value.type) == (field, "invalid_request_error")
        assert (await client.chat.completions.create(**asked, extra_body=neutral)).choices
        for field, value in {"echo": True, "suffix": "end", "best_of": 2, "logprobs": 0}.items():
            with pytest.raises(openai.BadRequestError, match=field):
                await client.completions.create(model="tiny", prompt="a", extra_body={field: value})


async def test_errors_reach_the_client_as_its_own_classes(tiny):
    @model(inputs={"prompt": Spec(str)}, outputs={"text": Spec(str)})
    def halting(prompt):
        yield {"text": "a"}
        raise RuntimeError("out of words")

    models = [tiny, double, halting]
    async with client_for(Server(models=models), api_key="key") as client:
        assert [each.id async for each in client.models.list()] == ["double", "halting", "tiny"]
        assert (await client.models.retrieve("tiny")).id == "tiny"
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.NotFoundError) as missing:
            await client.completions.create(model="none", prompt="a")
        assert missing.value.code == "model_not_found"
        with pytest.raises(openai.BadRequestError, match="can't give embeddings"):
            await client.embeddings.create(model="double", input="a")
        for stream in False, True:
            with pytest.raises(openai.BadRequestError, match="context holds 512"):
                await client.completions.create(model="tiny", prompt="a" * 600, stream=stream)
        with pytest.raises(openai.InternalServerError, match="out of words"):
            await client.completions.create(model="halting", prompt="a")
        with pytest.raises(openai.APIError, match="out of words"):
            async for _ in await client.completions.create(
                model="halting", prompt="a", stream=True
            ):
                pass


async def test_a_model_of_your_own_needs_only_a_prompt_and_text():
    held = Held()
    held.let_go.set()
    async with client_for(Server(models=held.models)) as client:
        answer = await client.completions.create(model="drip", prompt="a")
    assert (answer.choices[0].text, answer.usage) == ("firstlast", None)
