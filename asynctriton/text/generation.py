"""A causal language model, served with continuous batching."""

import functools
from collections.abc import Sequence

from asynctriton import ActiveRequest, InvalidArgumentError, Model, Spec, stepwise
from asynctriton.errors import check_number
from asynctriton.extras import needs_extra

with needs_extra("llm"):
    from .llm.answer import Answer, Defaults
    from .llm.architecture import Architecture
    from .llm.batch import Batch
    from .llm.engine import Engine
    from .llm.pieces import Detokenizer
    from .llm.prompts import Prompts
    from .source import Source, default_name, fetch, read_json

_FILES = "*config.json", "*token*.json", "chat_template.jinja", "model*.safetensors*"


def generator(
    source: Source,
    *,
    name: str | None = None,
    slots: int = 32,
    cache_bytes: int = 2 << 30,
    prompt_chunk: int = 128,
    threads: int | None = None,
) -> Model:
    """A streaming model from "prompt", or from "messages" in JSON, to pieces of "text".

    `source` is a hub id or a folder, and is read when the server loads the model. At most `slots`
    requests share a step, and their KV cache takes at most `cache_bytes`. A step reads at most
    `prompt_chunk` tokens of prompts. `threads` defaults to the cores that the process may use.
    """
    check_number("cache_bytes", cache_bytes, least=1)
    check_number("prompt_chunk", prompt_chunk, least=1)
    check_number("threads", 1 if threads is None else threads, least=1)
    return stepwise(
        name=default_name(source) if name is None else name,
        inputs={
            "prompt": Spec(str, optional=True),
            "messages": Spec(str, optional=True),
            "stop": Spec(str, (-1,), optional=True),
        },
        outputs={"text": Spec(str)},
        slots=slots,
    )(functools.partial(_Generator, source, slots, cache_bytes, prompt_chunk, threads))


class _Generator:
    def __init__(
        self, source: Source, slots: int, cache_bytes: int, prompt_chunk: int, threads: int | None
    ) -> None:
        # An architecture that we can't run is refused before its weights are downloaded.
        Architecture.from_config(read_json(fetch(source, ["config.json"]) / "config.json"))
        folder = fetch(source, _FILES)
        engine = Engine(folder, rows=slots, cache_bytes=cache_bytes, threads=threads)
        self._context = engine.cache.context
        self._prompts = Prompts(folder, self._context, engine.architecture.vocabulary)
        self._defaults = Defaults(folder)
        self._batch = Batch(engine, prompt_chunk)

    def start(self, request: ActiveRequest) -> None:
        inputs, prompts = request.inputs, self._prompts
        if (is_chat := "messages" in inputs) == ("prompt" in inputs):
            raise InvalidArgumentError("give either the input 'prompt' or 'messages'")
        encode = prompts.encode_chat if is_chat else prompts.encode_text
        request.state = Answer(
            encode(inputs["messages" if is_chat else "prompt"]),
            request.parameters,
            list(inputs.get("stop", ())),
            defaults=self._defaults,
            context=self._context,
            detokenizer=Detokenizer(prompts.tokenizer, continues_text=not is_chat),
        )

    def __call__(self, requests: Sequence[ActiveRequest]) -> None:
        by_tokens = {request.state.tokens: request for request in requests}
        for tokens, logits in self._batch.step(list(by_tokens)).items():
            with by_tokens[tokens] as request:
                answer: Answer = request.state
                text = answer.advance(logits)
                if answer.finish_reason:
                    request.response_parameters.update(answer.summary())
                request.emit({"text": text})
                if answer.finish_reason:
                    request.finish()

    def stop(self, request: ActiveRequest) -> None:
        self._batch.drop(request.state.tokens)
