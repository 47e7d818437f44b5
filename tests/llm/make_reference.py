"""Writes reference.json: what transformers generates greedily, in float32, one request at a time.

Run it in an environment of its own, with torch, transformers and ml-dtypes.
"""

import json
import os
import tempfile
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import tiny_models
import torch
import transformers

SMOL_REQUESTS = [
    {"prompt": "The capital of France is"},
    {"prompt": "def fibonacci(n):\n"},
    {"prompt": "日本の首都は東京です。中国の首都は"},
    {"prompt": "".join(f"{n} squared is {n * n}. " for n in range(28))},
    {"messages": [{"role": "user", "content": "What is 2 + 2?"}]},
    {
        "messages": [
            {"role": "system", "content": "Answer with emoji 🎉."},
            {"role": "user", "content": "Hello!"},
            {"role": "assistant", "content": "👋🙂"},
            {"role": "user", "content": "Name three fruits."},
        ]
    },
]


def generate(model, ids, **options):
    output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=32, **options)
    return output[0, len(ids) :].tolist()


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def tiny(changes, **options):
    with tempfile.TemporaryDirectory() as folder:
        model = load(tiny_models.write(Path(folder), **changes))
        return [generate(model, list(each.encode()), **options) for each in tiny_models.PROMPTS]


def smol():
    model = load(tiny_models.SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models.SMOL)
    for request in SMOL_REQUESTS:
        if "prompt" in request:
            ids = tokenizer(request["prompt"]).input_ids
        else:
            ids = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)
            ids = ids["input_ids"]
        tokens = generate(model, ids)
        yield {
            "request": request,
            "text": tokenizer.decode(tokens, skip_special_tokens=True),
            "prompt_tokens": len(ids),
            "completion_tokens": len(tokens),
        }


reference = {name: tiny(changes) for name, changes in tiny_models.VARIANTS.items()}
reference["repetition_penalty"] = tiny({}, repetition_penalty=1.5)
reference["smol"] = list(smol())
reference["transformers"] = transformers.__version__
lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in reference.items()]
Path(__file__).with_name("reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
