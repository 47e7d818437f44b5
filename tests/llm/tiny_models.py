"""Tiny models with seeded random weights, one for each feature of the Llama family."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 257
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
BASE = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "eos_token_id": END,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "plain": {},
    "tied, ungrouped": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "biases, wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "llama3 rope": {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0}},
    "mistral window": {"model_type": "mistral", "sliding_window": 24},
    "qwen2": {"model_type": "qwen2", "sliding_window": 24},
    "qwen2 window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
}
PROMPTS = ["x", "Short one", "Grüße, 世界! " * 3, "A prompt that takes several chunks. " * 8]


def write(folder, *, dtype=ml_dtypes.bfloat16, shards=1, **changes):
    """A model whose tokens are bytes, so that it splits characters all the time."""
    config = BASE | changes
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: array.astype(dtype) for name, array in _tensors(config).items()}
    files = {"config.json": config, "tokenizer.json": _tokenizer()}
    files["tokenizer_config.json"] = {
        "bos_token": "<|start|>",
        "eos_token": {"content": "<|end|>"},
        "chat_template": TEMPLATE,
    }
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        places = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(tensors)}
        files["model.safetensors.index.json"] = {"weight_map": places}
        for file in set(places.values()):
            save_file({n: tensors[n] for n in tensors if places[n] == file}, folder / file)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _tensors(config):
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers never change.
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    query, key = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    tensors = {"model.embed_tokens.weight": random.randn(config["vocab_size"], width) / 4}

    def linear(name, rows, columns, bias=False):
        tensors[f"{name}.weight"] = random.randn(rows, columns) * 1.5 / columns**0.5
        if bias:
            tensors[f"{name}.bias"] = random.randn(rows) / 4

    def norm(name, size):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, size)

    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        biased = config.get("attention_bias")
        for part, rows in {"q": query, "k": key, "v": key}.items():
            name = f"{prefix}.self_attn.{part}"
            linear(f"{name}_proj", rows, width, biased or config["model_type"] == "qwen2")
            if config["model_type"] == "qwen3" and part != "v":
                norm(f"{name}_norm", head)
        linear(f"{prefix}.self_attn.o_proj", width, query, biased)
        linear(f"{prefix}.mlp.gate_proj", inner, width, config.get("mlp_bias"))
        linear(f"{prefix}.mlp.up_proj", inner, width, config.get("mlp_bias"))
        linear(f"{prefix}.mlp.down_proj", width, inner, config.get("mlp_bias"))
        norm(f"{prefix}.input_layernorm", width)
        norm(f"{prefix}.post_attention_layernorm", width)
    norm("model.norm", width)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], width)
    return tensors


def _tokenizer():
    # Byte-level tokenizers spell a printable byte as itself, and number the others from 256.
    others = [*range(33), *range(127, 161), 173]
    vocabulary = {chr(256 + others.index(b) if b in others else b): b for b in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": 256, "content": "<|start|>", "special": True, **flags},
            {"id": END, "content": "<|end|>", "special": True, **flags},
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
