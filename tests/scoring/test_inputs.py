"""A cell reaches the model exactly, or its row fails with the reason."""

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

from asynctriton import Spec
from asynctriton.scoring.inputs import Feed, batches


def convert(columns, **specs):
    """For each row, its inputs as lists, or its error."""
    table = pa.record_batch(columns)
    feeds = [Feed(name, spec, [at], ".") for at, (name, spec) in enumerate(specs.items())]
    rows = {}
    for batch in batches(table, feeds, rows):
        for name, array in batch.arrays.items():
            assert specs[name].dtype is str or array.dtype == specs[name].dtype
        for place, row in enumerate(batch.rows):
            assert row not in rows
            rows[row] = {name: array[place, ...].tolist() for name, array in batch.arrays.items()}
    return [rows[row] for row in range(table.num_rows)]


@pytest.mark.parametrize(
    ("dtype", "shape", "cell", "expected"),
    [
        ("int64", (), "9007199254740993", 9007199254740993),
        ("uint64", (), "18446744073709551615", 2**64 - 1),
        ("int32", (), " +12.0 ", 12),
        ("int32", (), "1.5E+03", 1500),
        ("int8", (), 3.0, 3),
        ("bool", (), "TRUE", True),
        ("float16", (), "-inf", -np.inf),
        (ml_dtypes.bfloat16, (), 0.5, 0.5),
        ("float32", (1,), 2, [2]),
        ("int64", (-1,), "[1, 9007199254740993]", [1, 9007199254740993]),
        ("float32", (-1,), "[]", []),
        ("float32", (2, 2), [1, 2, 3, 4], [[1, 2], [3, 4]]),
        ("float32", (-1, 2), "[[1, 2.5]]", [[1, 2.5]]),
        (str, (), "a\0", "a\0"),
        (str, (-1,), ["a", "b"], ["a", "b"]),
    ],
)
def test_cell_that_fits_is_delivered_exactly(dtype, shape, cell, expected):
    assert convert({"c": [cell]}, x=Spec(dtype, shape)) == [{"x": expected}]


@pytest.mark.parametrize(
    ("dtype", "shape", "cell", "reason"),
    [
        ("int8", (), "128", "fits int8"),
        ("int8", (), "0xFF", "whole number"),
        ("int64", (), "1" * 60, "whole number"),
        ("int32", (), "1.5", "whole number"),
        ("int32", (), 1.5, "does not fit int32"),
        ("uint8", (), -1, "does not fit uint8"),
        ("int64", (), float("nan"), "does not fit"),
        ("bool", (), 2, "does not fit bool"),
        ("float16", (), 1e6, "does not fit float16"),
        ("float64", (), "1e999", "does not fit"),
        ("float64", (), "12 kg", "column 'c': '12 kg' is not a number"),
        ("float64", (), " ", "column 'c' is empty"),
        ("float32", (-1,), [1, None], "empty item"),
        ("float32", (-1,), '[{"a": 1}]', "JSON list"),
        ("float32", (-1,), "[" * 5000 + "]" * 5000, "JSON list"),
        ("float32", (-1, -1), [[1], [1, 2]], "unequal lengths"),
        ("float32", (3,), [1, 2], "takes shape (3,), and this row has (2,)"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_cell_that_would_change_fails_with_its_reason(dtype, shape, cell, reason):
    [error] = convert({"c": [cell]}, x=Spec(dtype, shape))
    assert reason in error


def test_rows_stay_themselves_among_bad_ragged_and_partial_ones():
    random = np.random.default_rng(7)
    lists = [[n] * random.integers(4) if random.random() < 0.9 else None for n in range(2000)]
    texts = [str(random.choice([str(n), "", "bad"], p=[0.8, 0.1, 0.1])) for n in range(2000)]
    rows = convert(
        {"a": lists, "b": texts}, a=Spec("int32", (-1,)), b=Spec("int32", (), optional=True)
    )
    for row, items, text in zip(rows, lists, texts, strict=True):
        if items is None or text == "bad":
            assert ("is empty" if items is None else "'bad'") in row
        else:
            assert row == {"a": items} | ({"b": int(text)} if text else {})


def test_tensor_column_keeps_its_shape():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3))
    assert convert({"c": tensors}, x=Spec("int64", (-1, -1)))[1] == {"x": [[6, 7, 8], [9, 10, 11]]}
