"""Classifies pictures with ResNet-18, through an ensemble of `preprocess` and an ONNX model.

pip install ".[text,vision]" onnx
python examples/classify_image.py [--fp16] PICTURE...

The weights are timm's resnet18.a1_in1k, and the class names those of microsoft/resnet-50.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

from asynctriton import InvalidArgumentError, Server, Spec, ensemble, onnx_model
from asynctriton.text.source import fetch
from asynctriton.vision import IMAGENET_MEAN, IMAGENET_STD, preprocess


def classifier(graph_file, dtype):
    """Two steps, and the ensemble in which Triton passes "pixels" from one to the other."""
    prepare = preprocess(
        224, resize=235, resample="bicubic", mean=IMAGENET_MEAN, std=IMAGENET_STD, dtype=dtype
    )
    resnet = onnx_model(graph_file)
    classify = ensemble(
        "classify",
        [prepare, resnet],
        inputs={"image": Spec(bytes)},
        outputs={"probabilities": Spec(dtype, (1000,))},
        max_batch_size=32,
    )
    return [prepare, resnet, classify]


async def main(pictures, dtype):
    labels = json.loads(download("microsoft/resnet-50", "config.json").read_bytes())["id2label"]
    weights = safetensors.numpy.load_file(download("timm/resnet18.a1_in1k", "model.safetensors"))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(resnet18(weights, dtype), graph_file := Path(folder, "resnet18.onnx"))
        async with Server(models=classifier(graph_file, dtype)) as server:

            async def describe(picture):
                try:
                    response = await server.infer("classify", {"image": [picture.read_bytes()]})
                except (OSError, InvalidArgumentError) as error:
                    print(f"{picture}: {error}", file=sys.stderr)
                    return False
                [probabilities] = response["probabilities"]
                print(f"{picture}:")
                for index in np.argsort(-probabilities)[:3]:
                    print(f"  {float(probabilities[index]):4.0%}  {labels[str(index)]}")
                return True

            return all(await asyncio.gather(*map(describe, pictures)))


def download(repository, name):
    return fetch(repository, [name]) / name


def resnet18(weights, dtype):
    """Stands in for an export, which would need torch. With an ONNX file, skip this."""
    nodes, constants = [], []

    def node(kind, *inputs, name=None, **attributes):
        name = name or f"{kind}{len(nodes)}"
        nodes.append(onnx.helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(array):
        constants.append(onnx.numpy_helper.from_array(array.astype(dtype), f"w{len(constants)}"))
        return constants[-1].name

    def convolve(x, conv, norm, stride=1):
        """A convolution, with its batch normalisation folded in."""
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        kernel = weights[f"{conv}.weight"] * scale[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        pads = 4 * [kernel.shape[-1] // 2]
        return node("Conv", x, constant(kernel), constant(bias), strides=2 * [stride], pads=pads)

    x = node("Relu", convolve("pixels", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=4 * [1])
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = node("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", node("Add", x, y))
    x = node("Flatten", node("GlobalAveragePool", x))
    x = node("Gemm", x, constant(weights["fc.weight"].T), constant(weights["fc.bias"]))
    node("Softmax", x, name="probabilities")

    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    pixels = onnx.helper.make_tensor_value_info("pixels", element, ["rows", 3, 224, 224])
    result = onnx.helper.make_tensor_value_info("probabilities", element, ["rows", 1000])
    graph = onnx.helper.make_graph(nodes, "resnet18", [pixels], [result], constants)
    return onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 21)]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", nargs="+", type=Path, metavar="PICTURE")
    parser.add_argument("--fp16", action="store_true", help="use FP16 from end to end")
    arguments = parser.parse_args()
    sys.exit(not asyncio.run(main(arguments.pictures, "float16" if arguments.fp16 else "float32")))
