"""ONNX models and image preprocessing, against one `asyncio.to_thread` call for each request.

python benchmarks/onnx_files.py [tiny] [resnet] [pictures]
"""

import asyncio
import io
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import safetensors.numpy
from PIL import Image, ImageOps
from racing import race, report_stalls, with_callers

from asynctriton import Server, onnx_model  # Also turns onnxruntime's telemetry off.
from asynctriton.vision import IMAGENET_MEAN, IMAGENET_STD, preprocess

ROUNDS = 5
RANDOM = np.random.default_rng(0)


async def compare(title, model, inputs, direct, count):
    async with Server(models=[model]) as server:
        contenders = {
            "asynctriton": lambda _: server.infer(model.name, inputs),
            "to_thread": lambda _: asyncio.to_thread(direct),
        }
        await race(f"{title}, 1 caller", with_callers(contenders, 1), range(count // 4), ROUNDS)
        await race(f"{title}, 64 callers", with_callers(contenders, 64), range(count), ROUNDS)
        await report_stalls(with_callers(contenders, 64), range(2 * count))


async def compare_graph(title, graph, inputs, count):
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph, file := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(file)
        await compare(title, onnx_model(file), inputs, lambda: session.run(None, inputs), count)


async def tiny():
    graph = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[N, 128] x) => (float[N, 128] y)
            { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }""")
    weights = RANDOM.random((128, 128), np.float32)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    await compare_graph("Two layers of 128", graph, {"x": weights[:1]}, 3000)


async def resnet():
    example = runpy.run_path(Path(__file__).parents[1] / "examples/classify_image.py")
    file = example["download"]("timm/resnet18.a1_in1k", "model.safetensors")
    graph = example["resnet18"](safetensors.numpy.load_file(file), "float32")
    pixels = RANDOM.random((1, 3, 224, 224), np.float32)
    await compare_graph("ResNet-18", graph, {"pixels": pixels}, 64)


async def pictures():
    coarse = Image.fromarray(RANDOM.integers(256, size=(96, 128, 3), dtype=np.uint8))
    coarse.resize((1024, 768)).save(file := io.BytesIO(), "JPEG", quality=90)
    mean, std = np.float32([IMAGENET_MEAN, IMAGENET_STD])

    def direct():
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file.getvalue()))).convert("RGB")
        crop = picture.resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240))
        return ((np.asarray(crop, np.float32) / 255 - mean) / std).transpose(2, 0, 1).copy()

    model = preprocess(224, resize=256, mean=mean, std=std)
    await compare("JPEG of 1024 by 768", model, {"image": [file.getvalue()]}, direct, 128)


if __name__ == "__main__":
    cases = {each.__name__: each for each in (tiny, resnet, pictures)}
    for name in sys.argv[1:] or cases:
        asyncio.run(cases[name]())
