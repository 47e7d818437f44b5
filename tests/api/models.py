"""Small models for these tests. Each takes an int32 `x` and gives an int32 `y`."""

X = {"x": [1]}
TENSORS = """
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_INT32 dims: 1 }
"""
SOURCE = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        {initialize}

    def execute(self, requests):
        y = np.array([{value}], np.int32)
        return [pb.InferenceResponse([pb.Tensor("y", y)]) for _ in requests]
"""


def constant_files(value, version=1, initialize="pass", extra=""):
    return {
        "config.pbtxt": f'backend: "python"{TENSORS}{extra}',
        f"{version}/model.py": SOURCE.format(value=value, initialize=initialize),
    }


def write_constant(repository, name, *arguments, **keywords):
    for file, text in constant_files(*arguments, **keywords).items():
        (path := repository / name / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return repository / name


def pipeline_config(step):
    maps = 'input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    return f"""platform: "ensemble"{TENSORS}
        ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1 {maps} }} }}"""


async def answer(server, name, **keywords):
    return (await server.infer(name, X, **keywords))["y"].item()
