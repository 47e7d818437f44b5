"""BYTES tensors, whose layout we write and parse ourselves."""

import asyncio
import struct

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import write_model

from asynctriton import InternalError

LIAR = """
backend: "probe"
input { name: "x" data_type: TYPE_UINT8 dims: -1 }
output { name: "x_out" data_type: TYPE_STRING dims: -1 }
instance_group { kind: KIND_CPU }
"""


def parse(data, count):
    """The strings, or None if the bytes are not exactly that many."""
    strings = []
    while len(data) >= 4 and len(data) >= 4 + (length := struct.unpack_from("<I", data)[0]):
        strings.append(data[4 : 4 + length])
        data = data[4 + length :]
    return strings if not data and len(strings) == count else None


well_formed = st.lists(st.binary(max_size=90), max_size=6).map(
    lambda strings: b"".join(struct.pack("<I", len(each)) + each for each in strings)
)
damaged = st.builds(
    lambda data, at, junk: data[:at] + junk + data[at + 1 :],
    well_formed,
    st.integers(0, 40),
    st.sampled_from([b"", b"\xff", b"\x01", b"\xff\xff\xff\xff"]),
)


def test_any_bytes_from_a_backend_are_parsed_exactly_or_refused(serve, repository):
    write_model(repository, "liar", LIAR)

    @given(well_formed | damaged | st.binary(max_size=30), st.data())
    def check(data, choices):
        honest = [count for count in range(9) if parse(data, count) is not None]
        for count in *honest, choices.draw(st.integers(0, 8) | st.just(2**62)):
            parameters = {"mode": "as_strings", "count": count}
            call = server.infer("liar", {"x": np.frombuffer(data, np.uint8)}, parameters=parameters)
            try:
                strings = runner.run(call)["x_out"].tolist()
            except InternalError:
                strings = None
            assert strings == parse(data, count)

    with asyncio.Runner() as runner:
        runner.run((server := serve()).start())
        try:
            check()
        finally:
            runner.run(server.aclose())
