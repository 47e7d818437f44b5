"""Texts that are awkward to embed."""

from support import ROOT

SENTENCES = (ROOT / "examples/sentences.txt").read_text().splitlines()
AWKWARD = {
    "plain": SENTENCES[0],
    "empty": "",
    "blank": " \t\n",
    "longer than the tokenizer file's 128": " ".join(SENTENCES[:14]),
    "over-long": " ".join(SENTENCES),
    "one long word": "a" * 5000,
    "Chinese": "开往里斯本的火车六点一刻出发。",
    "Russian": "Поезд в Лиссабон отправляется в четверть седьмого.",
    "Arabic": "يغادر القطار إلى لشبونة في السادسة والربع.",
    "Hindi and Korean": "ट्रेन सवा छह बजे जाती है। 기차는 여섯 시에 떠납니다.",
    "accents and emoji": "  Ça coûte 5 € à İstanbul, STRAẞE 🚆👩‍👩‍👧 ",
    "control characters": "a\0b\x07c\u200bd\ufeff\r\ne",
    "special tokens": "[CLS] one [SEP] two [PAD] [MASK] </s>",
}
