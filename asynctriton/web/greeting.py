"""What `asynctriton serve` prints once it is ready."""

import json
import math
import shlex
from typing import Any
from urllib.parse import quote

from asynctriton import Server, Signature, Spec

_LONGEST_EXAMPLE = 32


async def greeting(server: Server, url: str, key_variable: str | None) -> str:
    """The address, the models, and a `curl` line for the first model whose request is short."""
    lines = [f"Serving on {url}"]
    request = None
    for name in server.models:
        signature = server.signature(name)
        streams = " (streams)" * signature.decoupled
        lines.append(
            f"  {name}: {_ports(signature.inputs)} -> {_ports(signature.outputs)}{streams}"
        )
        is_stateful = "sequence_batching" in (await server.config(name)).to_json()
        request = request or _example(signature, is_stateful)

    path, body = request or ("/v1/models", None)
    local = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    command = f"curl {shlex.quote(local + path)}"
    if key_variable:
        command += f' -H "Authorization: Bearer ${key_variable}"'
    if body:
        command += f" --json {shlex.quote(json.dumps(body))}"
    return "\n".join([*lines, "Try:", f"  {command}"])


def _ports(specs: dict[str, Spec]) -> str:
    return ", ".join(
        f"{name}{'?' * spec.optional} {spec.triton_type}{list(spec.shape or (1,))}"
        for name, spec in specs.items()
    )


def _example(signature: Signature, is_stateful: bool) -> tuple[str, dict[str, Any]] | None:
    name, inputs, outputs = signature.name, signature.inputs, signature.outputs
    texts = {key for key, spec in inputs.items() if spec.triton_type == "BYTES"}
    required = {key: spec for key, spec in inputs.items() if not spec.optional}
    if "text" in texts and "embedding" in outputs and len(required) == 1 and not is_stateful:
        return "/v1/embeddings", {"model": name, "input": "Hello"}
    if "prompt" in texts and "text" in outputs and {*required} <= {"prompt"} and not is_stateful:
        return "/v1/completions", {"model": name, "prompt": "Once upon a time"}

    tensors: list[dict[str, Any]] = []
    for key, spec in (required or inputs).items():
        shape = [1] * (signature.max_batch_size > 0) + [abs(each) for each in spec.shape or (1,)]
        if math.prod(shape) > _LONGEST_EXAMPLE:
            return None
        data = [{"BYTES": "Hello", "BOOL": True}.get(spec.triton_type, 1)] * math.prod(shape)
        tensors.append({"name": key, "datatype": spec.triton_type, "shape": shape, "data": data})
    call, body = "infer", dict[str, Any](inputs=tensors)
    if signature.decoupled:
        call, body = "generate_stream", {each["name"]: each["data"] for each in tensors}
    if is_stateful:
        body["parameters"] = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    return f"/v2/models/{quote(name)}/{call}", body
