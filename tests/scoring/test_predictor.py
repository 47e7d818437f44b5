"""The class for Ray Data, on the batches that Ray hands it. It needs no Ray to run."""

import numpy as np
import pyarrow as pa
import pytest
from scoring.scoring_models import vector

from asynctriton.ray import Predictor


@pytest.fixture
def predictor():
    predictor = Predictor(models=[vector], columns={"x": "features"})
    yield predictor
    predictor.close()


def test_numpy_batch_keeps_its_columns_and_gains_the_outputs(predictor):
    anything = np.array([object()] * 20)
    batch = predictor({"features": np.arange(40.0).reshape(20, 2), "other": anything})
    assert batch["other"] is anything
    assert batch["total"].to_pylist() == [4 * n + 1 for n in range(20)]


def test_ragged_numpy_batch_has_its_bad_row_fail_alone(predictor):
    batch = predictor({"features": np.array([np.ones(2), None, np.ones(3)], object)})
    assert batch["total"].to_pylist() == [2, None, 3]
    assert batch["error"].to_pylist() == [None, "column 'features' is empty", None]


def test_batch_of_only_empty_rows_fails_its_rows_and_not_the_job(predictor):
    batch = predictor({"features": np.array([None])})
    assert batch["error"].to_pylist() == ["column 'features' is empty"]


@pytest.mark.parametrize("count", [0, 2])
def test_arrow_batch_in_several_chunks_is_scored(predictor, count):
    table = pa.concat_tables([pa.table({"id": ["007"], "features": [[1, 2]]})] * 2)[:count]
    row = {"id": "007", "features": [1, 2], "reversed": [2, 1], "total": 3, "error": None}
    assert predictor(table).to_pylist() == [row] * count
