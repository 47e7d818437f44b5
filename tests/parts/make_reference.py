"""Writes reference.json: sentence-transformers' vectors for the awkward texts. Needs torch.

PYTHONPATH=tests python tests/parts/make_reference.py
"""

import json
import os
from pathlib import Path

from parts.texts import AWKWARD

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from sentence_transformers import SentenceTransformer

minilm = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
lines = []
for name, text in AWKWARD.items():
    vector = [round(float(value), 5) for value in minilm.encode(text)]
    entry = {"tokens": minilm.preprocess([text])["input_ids"].shape[1], "vector": vector}
    lines.append(f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}")
Path(__file__).with_name("reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
