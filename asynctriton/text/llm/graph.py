"""Writes a model of the Llama family as an ONNX graph, in memory.

A run takes the tokens of many requests packed into one matrix, so each weight is read once and
nothing is padded. Only attention tells them apart, in two lanes over the same KV cache: `decode`
has one token for each row of the cache, and `prompt` has many tokens for a single row.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from asynctriton.text.llm.architecture import Architecture
from asynctriton.text.llm.weights import Weights

LANES = ("decode", "prompt")
_CONTRIB = "com.microsoft"


def cache_names(lane: str, layer: int, when: str) -> list[str]:
    return [f"{lane}.{when}.{layer}.{part}" for part in ("key", "value")]


class Graph:
    """`model` refers by name to the arrays in `constants`, which can exceed protobuf's 2 GiB."""

    def __init__(self, architecture: Architecture, weights: Weights, positions: int) -> None:
        self._shape = architecture
        self._weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, NDArray[np.float32]] = {}
        self._inputs = [
            _tensor("embeddings", TensorProto.FLOAT, 1, "tokens", architecture.width),
            _tensor("collect", TensorProto.INT32, 1, "tokens"),
            _tensor("wanted", TensorProto.INT32, "wanted_tokens"),
            _tensor("longest", TensorProto.INT32),
        ]
        for lane in LANES:
            self._inputs += [
                _tensor(f"{lane}.spread", TensorProto.INT32, f"{lane}_rows", f"{lane}_tokens"),
                _tensor(f"{lane}.last_position", TensorProto.INT32, f"{lane}_rows"),
                _tensor(f"{lane}.new_tokens", TensorProto.INT32, f"{lane}_rows"),
            ]
        self._outputs = [_tensor("logits", TensorProto.FLOAT, "wanted_tokens", None)]

        angles = np.outer(np.arange(positions, dtype=np.float32), architecture.frequencies)
        self.constants |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        self._write_network()

    @property
    def model(self) -> bytes:
        constants = [
            TensorProto(
                name=name,
                data_type=TensorProto.FLOAT,
                dims=array.shape,
                data_location=TensorProto.EXTERNAL,
                external_data=[onnx.StringStringEntryProto(key="location", value="memory")],
            )
            for name, array in self.constants.items()
        ]
        graph = helper.make_graph(self._nodes, "llm", self._inputs, self._outputs, constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
        return bytes(model.SerializeToString())

    def _write_network(self) -> None:
        shape = self._shape
        residual = "embeddings"
        hidden = self._norm(residual, "model.layers.0.input_layernorm", shape.width)
        for layer in range(shape.layers):
            prefix = f"model.layers.{layer}"
            attended = self._attention(hidden, layer)
            last = layer == shape.layers - 1
            if last:  # The other tokens have left their keys and values, which is all they owe.
                attended = self._node("Gather", attended, "wanted", axis=1)
                residual = self._node("Gather", residual, "wanted", axis=1)
            change = self._linear(
                attended,
                shape.heads * shape.head_width,
                {f"{prefix}.self_attn.o_proj": shape.width},
            )
            hidden, residual = self._add_norm(
                change, residual, f"{prefix}.post_attention_layernorm"
            )
            following = "model.norm" if last else f"model.layers.{layer + 1}.input_layernorm"
            hidden, residual = self._add_norm(self._mlp(hidden, prefix), residual, following)
        tied = shape.tied_embeddings and "lm_head.weight" not in self._weights
        head = "model.embed_tokens" if tied else "lm_head"
        logits = self._linear(hidden, shape.width, {head: shape.vocabulary})
        self._node("Flatten", logits, axis=2, outputs=["logits"])

    def _attention(self, hidden: str, layer: int) -> str:
        shape, prefix = self._shape, f"model.layers.{layer}.self_attn"
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        widths = {f"{prefix}.{part}_proj": n * shape.head_width for part, n in heads.items()}
        packed = self._linear(hidden, shape.width, widths)
        if shape.normalises_heads:
            packed = self._normalise_heads(packed, prefix)
        packed = self._node("Flatten", packed, axis=2)
        lanes = [self._lane(packed, lane, layer) for lane in LANES]
        return self._node("Gather", self._node("Concat", *lanes, axis=0), "collect")

    def _normalise_heads(self, packed: str, prefix: str) -> str:
        shape = self._shape
        by_head = self._reshape(packed, 1, -1, shape.heads + 2 * shape.kv_heads, shape.head_width)
        sizes = self._node("Constant", value_ints=[shape.heads, shape.kv_heads, shape.kv_heads])
        query, key, value = parts = [f"{prefix}.{part}" for part in "qkv"]
        self._node("Split", by_head, sizes, axis=2, outputs=parts)
        normalised = [self._norm(part, f"{part}_norm", shape.head_width) for part in (query, key)]
        return self._reshape(self._node("Concat", *normalised, value, axis=2), 0, 0, -1)

    def _lane(self, packed: str, lane: str, layer: int) -> str:
        shape = self._shape
        past, present = cache_names(lane, layer, "past"), cache_names(lane, layer, "present")
        dims = (f"{lane}_rows", shape.kv_heads, "capacity", shape.head_width)
        self._inputs += [_tensor(name, TensorProto.FLOAT, *dims) for name in past]
        self._outputs += [_tensor(name, TensorProto.FLOAT, *dims) for name in present]
        attended = self._node(
            "GroupQueryAttention",
            self._node("Gather", packed, f"{lane}.spread"),
            *["", ""],  # Keys and values are packed with the queries.
            *past,
            *[f"{lane}.last_position", "longest", "cos", "sin"],
            *[""] * 7,
            f"{lane}.new_tokens",
            outputs=[f"{lane}.attended.{layer}", *present],
            domain=_CONTRIB,
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
            local_window_size=shape.windows[layer] or -1,
        )
        return self._node("Flatten", attended, axis=2)

    def _mlp(self, hidden: str, prefix: str) -> str:
        width, inner = self._shape.width, self._shape.inner_width
        gate = self._linear(hidden, width, {f"{prefix}.mlp.gate_proj": inner})
        up = self._linear(hidden, width, {f"{prefix}.mlp.up_proj": inner})
        silu = self._node("QuickGelu", gate, alpha=1.0, domain=_CONTRIB)
        return self._linear(self._node("Mul", silu, up), inner, {f"{prefix}.mlp.down_proj": width})

    def _linear(self, value: str, width: int, parts: dict[str, int]) -> str:
        """One product for all `parts`, which map a layer's name to its number of outputs."""
        first = next(iter(parts))
        matrices = [self._weights.read(f"{name}.weight", n, width) for name, n in parts.items()]
        matrix = self._constant(f"{first}.weight", *matrices)
        product = self._node("FusedMatMul", value, matrix, transB=1, domain=_CONTRIB)
        if f"{first}.bias" not in self._weights:
            return product
        biases = [self._weights.read(f"{name}.bias", n) for name, n in parts.items()]
        return self._node("Add", product, self._constant(f"{first}.bias", *biases))

    def _norm(self, value: str, name: str, width: int) -> str:
        scale = self._constant(name, self._weights.read(f"{name}.weight", width))
        return self._node("RMSNormalization", value, scale, epsilon=self._shape.epsilon)

    def _add_norm(self, change: str, residual: str, name: str) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        scale = self._constant(name, self._weights.read(f"{name}.weight", self._shape.width))
        outputs = [f"{name}.normalised", "", "", f"{name}.sum"]
        self._node(
            "SkipSimplifiedLayerNormalization",
            *[change, residual, scale],
            outputs=outputs,
            domain=_CONTRIB,
            epsilon=self._shape.epsilon,
        )
        return outputs[0], outputs[3]

    def _reshape(self, value: str, *dims: int) -> str:
        return self._node("Reshape", value, self._node("Constant", value_ints=dims))

    def _constant(self, name: str, *parts: NDArray[Any]) -> str:
        self.constants[name] = np.concatenate(parts, dtype=np.float32)
        return name

    def _node(
        self, kind: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any
    ) -> str:
        outputs = outputs or [f"{kind}.{len(self._nodes)}"]
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]


def _tensor(name: str, dtype: int, *dims: int | str | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, dims)
