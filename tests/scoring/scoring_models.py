"""Small models for the scoring tests, importable by the command and by Ray's workers."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from asynctriton import Spec, current_context, model

NUMBER, TEXT = Spec("float64", ()), Spec(str, ())


@model(inputs={"x": NUMBER}, outputs={"y": NUMBER}, max_batch_size=64)
def double(x):
    if (x == 666).any():
        raise ValueError("an unlucky number")
    return {"y": 2 * x}


@model(inputs={"text": TEXT}, outputs={"loud": TEXT}, max_batch_size=64)
def shout(text):
    return {"loud": np.array([each.upper() for each in text], object)}


@model(inputs={"text": TEXT, "price": NUMBER}, outputs={"cost": NUMBER}, max_batch_size=64)
def by_letter(text, price):
    return {"cost": price * [len(each) for each in text]}


@model(
    inputs={"x": Spec("float32", (-1,))},
    outputs={"reversed": Spec("float32", (-1,)), "total": Spec("float32", (1,))},
    max_batch_size=8,
)
def vector(x):
    return {"reversed": x[:, ::-1], "total": x.sum(axis=1, keepdims=True)}


@model(inputs={"x": Spec("float64", (-1,))}, outputs={"share": Spec("float64", (-1,))})
def unbatched(x):
    return {"share": x / x.sum()}


@model(inputs={"text": TEXT}, outputs={"letters": TEXT, "codes": Spec("int32", ())})
def spell(text):
    for letter in text:
        if not letter.isalpha():
            raise ValueError(f"can't spell {letter}")
        yield {"letters": letter + current_context().parameters["gap"], "codes": ord(letter)}


@model(inputs={"x": Spec("uint8", ())}, outputs={"byte": Spec(bytes, ())}, max_batch_size=8)
def to_byte(x):
    return {"byte": [bytes([each]) for each in x]}


@model(inputs={"x": NUMBER}, outputs={"y": NUMBER}, max_batch_size=2, max_queue_size=2)
def busy(x):
    time.sleep(0.001)
    return {"y": 2 * x}


@model(inputs={"x": NUMBER}, outputs={"y": NUMBER, "pid": Spec("int64", ())}, max_batch_size=32)
def mortal(x):
    """Takes its time. At row 1000 it sends itself the signal named in the file $FUSE, once."""
    time.sleep(float(os.environ.get("PAUSE", 0)))
    if 1000 in x and (fuse := Path(os.environ.get("FUSE", ""))).is_file():
        name = fuse.read_text()
        fuse.unlink()
        os.kill(os.getpid(), signal.Signals[name])
    return {"y": 2 * x, "pid": np.full(len(x), os.getpid())}


@model(inputs={"x": NUMBER}, outputs={"y": NUMBER})
def fatal(x):
    os.kill(os.getpid(), signal.SIGKILL)
