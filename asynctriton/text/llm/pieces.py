"""Turns tokens into text as they come, in whole characters, and ends it before a stop string."""

from collections.abc import Sequence

from tokenizers import CompiledTokenizer


class Detokenizer:
    def __init__(self, tokenizer: CompiledTokenizer, *, continues_text: bool) -> None:
        self._decode = tokenizer.decode
        # Some tokenizers drop the space that starts a text. Decoding after a word keeps it.
        self._word = list(tokenizer.encode("a", add_special_tokens=False).ids)
        self._word_length = len(self._decode(self._word))
        self._started = continues_text
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The new text, which is empty while its last character may be incomplete."""
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._pending.clear()
        self._started = True
        return text

    def rest(self) -> str:
        if self._started:
            return self._decode(self._word + self._pending)[self._word_length :]
        return self._decode(self._pending)


class StopFilter:
    """Holds text back for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str, *, last: bool = False) -> str:
        if not self._stops:
            return text
        text = self._held + text
        found = [text.find(stop) for stop in self._stops if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if last else min(_start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
