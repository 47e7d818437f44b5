"""Turns a prompt, or chat messages through the model's template, into tokens."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from asynctriton.errors import InvalidArgumentError, shorten
from asynctriton.text.source import read_json, read_tokenizer

# No valid text holds a lone surrogate, so one can mark the places where a token must not span.
_SEAM = "\ud800"
_JSON_PER_TOKEN = 64  # Characters. Even text with every one escaped takes far fewer.


class Prompts:
    def __init__(self, folder: Path, context: int, vocabulary: int) -> None:
        self.tokenizer = read_tokenizer(folder).compile()
        self._context = context
        self._vocabulary = vocabulary
        special = [token.content for token in self.tokenizer.added_tokens.values() if token.special]
        self._inside_special = re.compile(
            "|".join(f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in special) or "(?!)"
        )
        self._template = _read_template(folder)

    def encode_text(self, text: str) -> list[int]:
        self._refuse_oversized(text)
        return self._checked(list(self.tokenizer.encode(text).ids))

    def encode_chat(self, messages: str) -> list[int]:
        """A special token typed into a message stays text, so that nobody can forge a turn."""
        if self._template is None:
            raise InvalidArgumentError("this model has no chat template: send it a 'prompt'")
        if len(messages) > (most := _JSON_PER_TOKEN * self._context):
            raise InvalidArgumentError(
                f"'messages' has {len(messages)} characters, and the limit is {most} "
                f"for a context of {self._context} tokens"
            )
        try:
            parsed = [_plain(message) for message in _parse(messages)]
            text = self._template.render(messages=self._with_seams(parsed))
        except (ValueError, TypeError, RecursionError, jinja2.TemplateError) as error:
            raise InvalidArgumentError(f"'messages' can't be made into a prompt: {error}") from None
        self._refuse_oversized(text)
        parts = (
            self.tokenizer.encode(part, add_special_tokens=False) for part in text.split(_SEAM)
        )
        return self._checked([token for part in parts for token in part.ids])

    def _with_seams(self, value: Any) -> Any:
        match value:
            case str():
                value.encode()  # Refuses the sender's own surrogates.
                return self._inside_special.sub(rf"\g<0>{_SEAM}", value)
            case list():
                return [self._with_seams(each) for each in value]
            case dict():
                return {self._with_seams(key): self._with_seams(value[key]) for key in value}
        return value

    def _refuse_oversized(self, text: str) -> None:
        """Tokenising all of a text that can't fit would only stall the running streams."""
        size = 16 * self._context
        while size < len(text):
            count = len(self.tokenizer.encode(text[:size].replace(_SEAM, "")).ids)
            if count > 2 * self._context:
                self._refuse(f"at least {count}")
            size *= 4

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidArgumentError("the prompt is empty")
        if len(tokens) >= self._context:
            self._refuse(str(len(tokens)))
        if (highest := max(tokens)) >= self._vocabulary:
            token = self.tokenizer.id_to_token(highest)
            raise InvalidArgumentError(f"the model has no embedding for the token {token!r}")
        return tokens

    def _refuse(self, count: str) -> NoReturn:
        raise InvalidArgumentError(
            f"the prompt has {count} tokens, and the context holds {self._context}, answer included"
        )


def _parse(messages: str) -> list[Any]:
    parsed = json.loads(messages)
    if not isinstance(parsed, list) or not parsed:
        raise ValueError("it must be a JSON list of one message or more")
    return parsed


def _plain(message: Any) -> dict[str, Any]:
    """The message with its content as one string, which is what templates expect."""
    match message:
        case {"role": str(), "content": str()} | {"role": str(), "tool_calls": [_, *_]}:
            return {**message, "content": message.get("content") or ""}
        case {"role": str(), "content": list(parts)}:
            return {**message, "content": "".join(map(_text_of, parts))}
    raise ValueError(f"a message needs a 'role' and a 'content' string, unlike {shorten(message)}")


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(f"this model reads only text, not {shorten(part)}")


def _read_template(folder: Path) -> jinja2.Template | None:
    config = read_json(folder / "special_tokens_map.json", required=False)
    config |= read_json(folder / "tokenizer_config.json", required=False)
    file = folder / "chat_template.jinja"
    source = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not source:
        return None
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    # Templates are written for transformers, so these are its settings and its helpers.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    names = {
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        "raise_exception": _raise,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    # These tags only mark the answers for training.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    try:
        return sandbox.from_string(source, globals=tokens | names)
    except jinja2.TemplateSyntaxError as error:
        raise InvalidArgumentError(f"the model's chat template is broken: {error}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
