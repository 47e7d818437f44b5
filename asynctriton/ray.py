"""Scoring on Ray Data, with one server in each worker."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from asynctriton import Ensemble, Model, Server
from asynctriton.extras import needs_extra

with needs_extra("ray"):
    import pyarrow as pa

    from asynctriton.scoring.arrays import to_arrow
    from asynctriton.scoring.columns import Choices, match_columns
    from asynctriton.scoring.engine import BackgroundServer
    from asynctriton.scoring.scorer import Options, RowModel, Scorer

__all__ = ["Predictor"]


class Predictor:
    """For `Dataset.map_batches`: adds a column for each output of a model, and an `error` column.

    `repository`, `models` and any other keyword go to `Server`. `model` names the one to use, if
    there are several. `columns` maps an input to a column, or a list of them, of another name.
    """

    def __init__(
        self,
        repository: str | os.PathLike[str] | None = None,
        *,
        models: Iterable[Model | Ensemble] = (),
        model: str | None = None,
        columns: Choices | None = None,
        parameters: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        binary: Sequence[str] = (),
        **server_options: Any,
    ) -> None:
        self._options = Options(model, columns or {}, parameters or {}, batch_size, binary, ".")
        self._background = BackgroundServer(Server(repository, models=models, **server_options))
        self.close = weakref.finalize(self, self._background.close)
        self._model = RowModel.of(self._background.server, self._options)

    def __call__(self, batch: Any) -> Any:
        """Takes Ray's "numpy", "pyarrow" and "pandas" batches."""
        if isinstance(batch, Mapping):
            scores = self._score(self._used_columns(batch))
            return {**batch, **dict(zip(scores.schema.names, scores.columns, strict=True))}
        if not isinstance(batch, pa.Table):
            batch = pa.Table.from_pandas(batch, preserve_index=False)
        columns = [column.combine_chunks() for column in batch.columns]
        scores = self._score(pa.record_batch(columns, batch.schema))
        for field, column in zip(scores.schema, scores.columns, strict=True):
            batch = batch.append_column(field, column)
        return batch

    def _score(self, table: pa.RecordBatch) -> pa.RecordBatch:
        scorer = Scorer(self._model, table.schema, self._options)
        return self._background.submit(scorer, table, {}).result()

    def _used_columns(self, batch: Mapping[str, Any]) -> pa.RecordBatch:
        """The batch in Arrow, with nulls for unused columns, since those may hold anything."""
        matched = match_columns(self._model.inputs, self._options.columns, list(batch))
        used = {position for positions in matched.values() for position in positions}
        columns = [
            _column(values) if position in used else pa.nulls(len(values))
            for position, values in enumerate(batch.values())
        ]
        return pa.record_batch(columns, list(batch))


def _column(values: Any) -> pa.Array:
    if values.dtype != object:
        return to_arrow(values)
    return pa.array([item.tolist() if isinstance(item, np.ndarray) else item for item in values])
