"""Times JSON libraries on tensors, in microseconds: why msgspec reads and orjson writes."""

import json
import timeit

import msgspec
import numpy as np
import orjson

FLOATS = msgspec.json.Decoder(list[float])


def compare(size):
    array = np.random.default_rng(0).random(size, np.float32)
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    ways = {
        "read with json": lambda: np.array(json.loads(text), np.float32),
        "read with orjson": lambda: np.array(orjson.loads(text), np.float32),
        "read with msgspec, types checked": lambda: np.array(FLOATS.decode(text), np.float32),
        "write with json": lambda: json.dumps(array.tolist()).encode(),
        "write with orjson": lambda: orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY),
        "write with msgspec": lambda: msgspec.json.encode(array.tolist()),
    }
    calls = 1 + 20_000 // size
    for name, way in ways.items():
        best = min(timeit.repeat(way, number=calls, repeat=5)) / calls
        print(f"{size:7} floats, {name:33}{best * 1e6:10.1f}")


if __name__ == "__main__":
    for size in 384, 150_528:
        compare(size)
