"""GPU models for worker processes, which import them by name."""

import numpy as np
from gpu_arrays import GpuArray, read

from asynctriton import Spec, model

VECTOR = Spec("float32", (-1,))
in_worker = model(inputs={"x": VECTOR}, outputs={"y": VECTOR}, device="cuda", processes=True)


@in_worker
def negate(x):
    return {"y": GpuArray(-read(x), delay=0.02)}


@in_worker
def negate_each(x):
    reused = GpuArray(np.zeros(1, np.float32))
    for value in read(x):
        reused.stream.write(reused.address, np.array([-value]))
        yield {"y": reused}


@in_worker
def too_large(x):
    return {"y": GpuArray(np.ones(int(read(x)[0]), np.float32))}
