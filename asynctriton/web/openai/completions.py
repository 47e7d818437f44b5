"""`/v1/completions` and `/v1/chat/completions`, streamed or not."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

import msgspec

from asynctriton import Server

from ..errors import HttpError
from ..events import event, send_events
from ..exchange import Exchange, sized
from .protocol import Reader, signature_of

type Json = dict[str, Any]

_MAX_PROMPTS = 64
_COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""
_SAMPLING = "temperature", "top_p", "top_k", "seed", "repetition_penalty", "ignore_eos"
_COUNTS = "prompt_tokens", "completion_tokens"
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Request(msgspec.Struct, kw_only=True):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None


class _TextRequest(_Request, kw_only=True):
    prompt: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=_MAX_PROMPTS)]


class _Part(msgspec.Struct, gc=False):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct, omit_defaults=True, gc=False):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    name: str | None = None
    # Clients send the assistant's message back as they got it, with these left empty.
    tool_calls: tuple[()] | None = None
    function_call: None = None
    audio: None = None


class _ChatRequest(_Request, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: int | None = None


_read_text = Reader(_TextRequest, _NEUTRAL | {"best_of": [1], "echo": [False], "suffix": [""]})
_read_chat = Reader(
    _ChatRequest,
    _NEUTRAL
    | {
        "logprobs": [False],
        "top_logprobs": [0],
        "modalities": [["text"]],
        "response_format": [{"type": "text"}],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
    },
)


async def completions(server: Server, exchange: Exchange) -> None:
    body = await exchange.read()
    request = await sized(len(body), _read_text, body)
    signature_of(server, request.model, "prompt", "text", "completions")
    prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    if request.max_tokens is None:
        request.max_tokens = _COMPLETION_TOKENS
    await _Completion(server, request, [{"prompt": each} for each in prompts]).answer(exchange)


async def chat_completions(server: Server, exchange: Exchange) -> None:
    body = await exchange.read()
    request = await sized(len(body), _read_chat, body)
    signature_of(server, request.model, "messages", "text", "chat completions")
    if request.max_completion_tokens is not None:
        if request.max_tokens not in (None, request.max_completion_tokens):
            raise HttpError(400, "'max_tokens' differs from 'max_completion_tokens'")
        request.max_tokens = request.max_completion_tokens
    for message in request.messages:
        message.tool_calls = None
        if message.role == "developer":
            message.role = "system"  # Chat templates know only the older name.
    await _Chat(server, request, [{"messages": msgspec.json.encode(request.messages)}]).answer(
        exchange
    )


class _Completion:
    """One request's choices, and the shape that they are given in."""

    prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, server: Server, request: _Request, inputs: list[Json]) -> None:
        self._server = server
        self._request = request
        self._inputs = inputs
        self._ends: list[Json] = [{} for _ in inputs]  # Each choice's response parameters.
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, text: str) -> Json:
        return {"text": text}

    def piece(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    async def answer(self, exchange: Exchange) -> None:
        if self._request.stream:
            async with aclosing(self._events()) as events:
                return await send_events(events, exchange.start, exchange.send)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._finished(i)) for i in range(len(self._inputs))]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__
        choices = [task.result() for task in tasks]
        await exchange.answer_json(self._head | {"choices": choices, "usage": self._usage()})

    async def _finished(self, index: int) -> Json:
        text = "".join([piece async for piece in self._pieces(index)])
        return self._choice(index, self.whole(text), is_last=True)

    async def _events(self) -> AsyncGenerator[bytes]:
        options = self._request.stream_options
        has_usage = options and options.include_usage
        head = self._head | {"usage": None} if has_usage else self._head
        for index in range(len(self._inputs)):
            is_first = True
            async with aclosing(self._pieces(index)) as pieces:
                async for text in pieces:
                    yield event(
                        head | {"choices": [self._choice(index, self.piece(text, is_first))]}
                    )
                    is_first = False
            last = self._choice(index, self.piece("", is_first), is_last=True)
            yield event(head | {"choices": [last]})
        if has_usage:
            yield event(head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _pieces(self, index: int) -> AsyncGenerator[str]:
        request, inputs = self._request, self._inputs[index]
        if request.stop:
            stop = [request.stop] if isinstance(request.stop, str) else request.stop
            inputs = inputs | {"stop": stop}
        given = ((name, getattr(request, name)) for name in ("max_tokens", *_SAMPLING))
        parameters = {name: value for name, value in given if value is not None}
        stream = self._server.stream(request.model, inputs, parameters=parameters, device="cpu")
        async with stream as responses:
            async for response in responses:
                self._ends[index] |= response.parameters
                if "text" in response and (text := response.text("text")):
                    yield text

    def _choice(self, index: int, content: Json, is_last: bool = False) -> Json:
        reason = self._ends[index].get("finish_reason", "stop") if is_last else None
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> Json | None:
        """None for a model that doesn't count its tokens."""
        if not all(name in end for end in self._ends for name in _COUNTS):
            return None
        usage = {name: sum(end[name] for end in self._ends) for name in _COUNTS}
        return usage | {"total_tokens": sum(usage.values())}


class _Chat(_Completion):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def piece(self, text: str, is_first: bool) -> Json:
        delta = {"content": text} if text else {}
        return {"delta": {"role": "assistant", "content": text} if is_first else delta}
