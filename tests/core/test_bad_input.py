import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import probe_config, write_model

from asynctriton import InvalidArgumentError, NotFoundError, Server, Spec
from asynctriton.spec import dtype_of
from asynctriton.values import to_array

GOOD = {"pixels": np.zeros((2, 3), np.float32), "words": [["a"], ["b"]]}
CIRCLE = []
CIRCLE += [CIRCLE, CIRCLE]


@pytest.fixture
def repository(repository):
    config = probe_config(batch=4, pixels=("FP32", [3]), words=("STRING", [1]))
    write_model(repository, "classifier", config)
    return repository


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"pixles": 1}, "no input 'pixles': did you mean 'pixels'"),
        ({7: 1}, "no input 7: expected one of 'pixels', 'words'"),
        ({"pixels": None}, "'pixels' .* is required, got None"),
        ({"pixels": np.zeros((2, 3))}, "'pixels' .* expected float32, got an array of float64"),
        ({"pixels": np.zeros(3, "f")}, r"'pixels' .* expected shape \(-1, 3\).* got \(3,\)"),
        ({"pixels": np.zeros((2, 4), "f")}, r"expected shape \(-1, 3\).* got \(2, 4\)"),
        ({"pixels": np.zeros((5, 3), "f")}, "'pixels' .* 1 to 4 rows .* got 5; server.map"),
        ({"pixels": np.zeros((0, 3), "f")}, "'pixels' .* 1 to 4 rows .* got 0"),
        ({"pixels": np.zeros((3, 3), "f")}, "'words' .* expected 3 rows, as in 'pixels', got 2"),
        ({"pixels": [[1, 2, 3], [1]]}, "'pixels' .* inhomogeneous"),
        ({"pixels": [["1", "2", "3"]]}, "'pixels' .* expected numbers of float32, got '1'"),
        ({"pixels": [[1e39, 0, 0]]}, r"'pixels' .* 1e\+39 does not fit float32"),
        ({"pixels": [[2**24 + 1, 0.5, 0]]}, "'pixels' .* 16777217 does not fit float32"),
        ({"pixels": [[1j, 0, 0]]}, "'pixels' .* expected numbers"),
        ({"pixels": np.zeros((1,) * 64, "f")}, "'pixels' .* 64 axes, and the limit is 32"),
        ({"pixels": {1, 2}}, "'pixels' .* got set"),
        ({"pixels": CIRCLE}, "'pixels' .* nested more than 64 deep"),
        ({"pixels": np.ma.masked_all((2, 3), "f")}, "'pixels' .* mask"),
        ({"words": [["a"], [1]]}, "'words' .* expected str or bytes, got 1"),
        ({"words": np.zeros((2, 1))}, "'words' .* expected strings, got an array of float64"),
        ({"words": [["a"], ["\ud800"]]}, "'words' .* surrogates not allowed"),
    ],
)
async def test_a_bad_input_is_named_and_the_next_request_works(server, change, says):
    with pytest.raises(InvalidArgumentError, match=says) as caught:
        await server.infer("classifier", GOOD | change)
    assert "'classifier'" in str(caught.value)
    assert isinstance(caught.value, ValueError)
    assert await server.infer("classifier", GOOD)


@pytest.mark.parametrize(
    ("keywords", "says"),
    [
        ({"inputs": {"words": [["a"]]}}, r"'pixels' .* is required, got only \['words'\]"),
        ({"inputs": [1]}, "expected a mapping .* got list"),
        ({"outputs": ["pixel_out"]}, "did you mean 'pixels_out'"),
        ({"outputs": []}, "expected outputs to list some of"),
        ({"parameters": {"p": [1]}}, "parameter 'p' .* got list"),
        ({"parameters": {"p": 2**63}}, "parameter 'p' .* got 9223372036854775808"),
        ({"parameters": {"p": 10**5000}}, "parameter 'p' .* bits"),
        ({"parameters": {"p": "a\0b"}}, "parameter 'p' .* NUL"),
        ({"parameters": {1: 1}}, "parameter 1 .* expected str"),
        ({"parameters": {"asynctriton_call": 1}}, "reserved"),
        ({"parameters": "p"}, "expected parameters to be a mapping"),
        ({"request_id": "a\0b"}, "request_id: .* NUL"),
        ({"request_id": 5}, "request_id: expected str"),
        ({"priority": -1}, "priority: expected an integer from 0"),
        ({"version": 1.5}, "version: expected an integer"),
        ({"timeout": "1"}, "timeout: expected seconds"),
        ({"timeout": math.nan}, "timeout: expected seconds"),
    ],
)
async def test_a_bad_keyword_is_named(server, keywords, says):
    with pytest.raises(InvalidArgumentError, match=says) as caught:
        await server.infer("classifier", **{"inputs": GOOD} | keywords)
    assert "'classifier'" in str(caught.value)


async def test_an_unknown_model_or_version_suggests_a_known_one(server):
    with pytest.raises(NotFoundError, match="did you mean 'classifier'"):
        await server.infer("Clasifier", GOOD)
    with pytest.raises(NotFoundError, match=r"no version 2: expected one of \[1\]"):
        await server.infer("classifier", GOOD, version=2)
    with pytest.raises(NotFoundError, match="did you mean 'echo'"):
        await server.load("ehco")


@pytest.mark.parametrize("name", ["", "..", "../echo", "a/b", "echo\0", "\ud800", "x" * 9999, None])
async def test_odd_model_names_never_reach_triton(server, name):
    for attempt in server.load, server.unload, lambda name: server.infer(name, GOOD):
        with pytest.raises((InvalidArgumentError, NotFoundError)) as caught:
            await attempt(name)
        assert len(str(caught.value)) < 300


def test_wrong_options_fail_before_the_server_starts():
    with pytest.raises(TypeError, match="did you mean 'max_in_flight'"):
        Server(max_inflight=3)
    with pytest.raises(InvalidArgumentError, match="max_in_flight: .* from 1 up, got 0"):
        Server(max_in_flight=0)
    with pytest.raises(InvalidArgumentError, match="expected what @model returns"):
        Server(models=[print])


@pytest.mark.parametrize("arguments", [("complex64",), ("nonsense",), ("int8", 3), ("int8", [-2])])
def test_a_wrong_spec_is_refused(arguments):
    with pytest.raises(InvalidArgumentError, match="expected"):
        Spec(*arguments)


numbers = st.booleans() | st.floats() | st.integers(-(2**65), 2**65) | st.integers(-300, 3000)


@pytest.mark.parametrize("datatype", [*range(1, 13), 14])
@given(values=st.lists(numbers, max_size=4))
def test_a_list_is_delivered_exactly_or_refused(datatype, values):
    dtype = dtype_of(datatype)
    try:
        delivered = to_array(values, dtype, "x")
    except InvalidArgumentError:
        assert not all(each in (0, 1) for each in values)
        return
    assert delivered.dtype == dtype
    for sent, got in zip(values, delivered.tolist(), strict=True):
        if isinstance(sent, float) and dtype.kind not in "biu":
            assert got == pytest.approx(sent, rel=2**-7, abs=1e-7, nan_ok=True)
        else:
            assert got == sent
