"""Converts between SQLite's values and pandas' columns, and refuses a value that would change."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import pandas

from quorlite.dask._reads import Partition
from quorlite.dask._writes import PartitionWrite
from quorlite.dbapi._types import with_times_as_text
from quorlite.protocol.answers.bulk import SelectedColumn
from quorlite.protocol.errors import BadRequest
from quorlite.protocol.sql_values import SqlValue

# This lists each dtype that can be asked for, and the types that it holds besides NULL.
_TYPES_BY_DTYPE: dict[str, set[type]] = {
    "Int64": {int},
    "Float64": {float},
    "string": {str},
    "object": {int, float, str, bytes},
}
# The other two affinities are those of untyped columns, blobs, dates and decimals.
_BY_AFFINITY = {"INTEGER": "Int64", "REAL": "Float64", "TEXT": "string"}


def dtypes_of(columns: Sequence[SelectedColumn], chosen: Mapping[str, str]) -> dict[str, str]:
    """Return each column's dtype, which is the user's choice or else follows from its affinity."""
    dtypes = {column.name: _BY_AFFINITY.get(column.affinity, "object") for column in columns}
    if len(dtypes) < len(columns):
        raise BadRequest("columns names a column twice.")
    for name, dtype in chosen.items():
        if name not in dtypes:
            raise BadRequest(f"dtypes names {name!r}, which is not among {list(dtypes)}.")
        if not isinstance(dtype, str) or dtype not in _TYPES_BY_DTYPE:
            raise BadRequest(
                f"The dtype of {name!r} must be one of {list(_TYPES_BY_DTYPE)}, not {dtype!r}. "
                "Convert it afterwards, with astype."
            )
    return dtypes | dict(chosen)


def empty_frame(dtypes: Mapping[str, str]) -> Any:
    return pandas.DataFrame({name: _series([], dtype) for name, dtype in dtypes.items()})


def read_frame(partition: Partition, dtypes: Mapping[str, str], *, columns: Sequence[str]) -> Any:
    """Read one partition as a pandas frame.

    Dask's optimizer sets `columns`. It may ask for none, and the frame must still have the right
    number of rows.
    """
    frames = []
    for rows in partition.pages(columns or list(dtypes)[:1]):
        series = {}
        for place, name in enumerate(columns):
            values = [row[place] for row in rows]
            _check(values, dtypes[name], f"{partition.table}.{name}", name)
            series[name] = _series(values, dtypes[name])
        frames.append(pandas.DataFrame(series, index=pandas.RangeIndex(len(rows))))
    return pandas.concat(frames, ignore_index=True)


def _series(values: list[SqlValue], dtype: str) -> Any:
    if dtype == "object":
        return pandas.Series(values, dtype=object)
    if dtype == "string":
        return pandas.Series(values, dtype=pandas.StringDtype("pyarrow"))
    # With the mask made here, no integer passes through a float on account of a NULL.
    missing = numpy.array([value is None for value in values], dtype=bool)
    filled = [0 if value is None else value for value in values]
    masked = pandas.arrays.IntegerArray if dtype == "Int64" else pandas.arrays.FloatingArray
    return pandas.Series(masked(numpy.array(filled, dtype=dtype.lower()), missing))


def _check(values: list[SqlValue], dtype: str, place: str, name: str) -> None:
    """Raise `BadRequest` if the dtype cannot hold one of these values exactly."""
    if strays := set(map(type, values)) - _TYPES_BY_DTYPE[dtype] - {type(None)}:
        for value in values:
            exact_real = dtype == "Float64" and isinstance(value, int) and float(value) == value
            if type(value) in strays and not exact_real:
                raise BadRequest(
                    f"{place} has the {type(value).__name__} {value!r:.60}, which the dtype "
                    f"{dtype} cannot hold. Read it with dtypes={{{name!r}: 'object'}}, or leave "
                    "such rows out with where."
                )


def check_writable(frame: Any) -> list[str]:
    """Return the names of a Dask DataFrame's columns, or raise if it cannot be written whole."""
    columns = list(frame.columns)
    if not columns or len({str(name).lower() for name in columns}) < len(columns):
        raise BadRequest(f"The frame must have columns, and no name twice; it has {columns}.")
    for name in frame._meta.index.names:
        if name is not None and name not in columns:
            raise BadRequest(
                f"The index {name!r} would not be written. Make it a column with reset_index(), "
                "or leave it out with reset_index(drop=True)."
            )
    return columns


def write_frame(write: PartitionWrite, frame: Any, number: int, columns: list[str]) -> int:
    """Write one partition of a frame, and return its number of rows."""
    # Dask does not always check a partition against the `meta` that it was promised.
    if len(frame.columns) != len(columns) or set(frame.columns) != set(columns):
        raise BadRequest(f"A partition has the columns {list(frame.columns)}, not {columns}.")
    return write.apply(zip(*(_values(frame[name]) for name in columns), strict=True), number)


def _values(series: Any) -> Any:
    """Return a column's values as SQLite's types.

    Frames are converted by column, since a row of mixed dtypes would make floats of its integers.
    """
    pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
    return [None if missing else with_times_as_text(_plain(value)) for value, missing in pairs]


def _plain(value: object) -> object:
    return value.item() if isinstance(value, numpy.number | numpy.bool_) else value
