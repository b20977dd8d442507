"""polars frames and series, as Arrow data. polars' own pickle is one block of bytes."""

from __future__ import annotations

from typing import Any

import polars as pl
import pyarrow as pa

from pyobjstore._codecs.builder import FrameBuilder, Reducer

# For smaller chunks, polars copies faster than each can be described.
_MIN_CHUNK_BYTES = 32 << 10
# polars exports these in forms of its own, which pyarrow cannot hold.
_NOT_ARROW = ("Object", "Int128", "UInt128", "Unknown")
_NUMBERS = {getattr(pl, f"{kind}{bits}") for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)} | {
    pl.Float32,
    pl.Float64,
}


def find_reducer(cls: type) -> Reducer | None:
    if cls is pl.DataFrame:
        return _reduce_frame
    if cls is pl.Series:
        return _reduce_series
    return None


def _reduce_frame(_builder: FrameBuilder, frame: Any) -> Any:
    if _is_better_copied(frame, sum(frame.n_chunks("all")), frame.dtypes):
        return NotImplemented
    # Column by column, since exporting a whole frame concatenates its chunks.
    return pl.DataFrame, (frame.to_dict(),)


def _reduce_series(_builder: FrameBuilder, series: Any) -> Any:
    dtype, flags = series.dtype, series.flags
    if (
        type(dtype) in _NUMBERS
        and series.n_chunks() == 1
        and not (series.null_count() or any(flags.values()))
    ):
        # As numpy sees it, which is several times quicker to describe than an Arrow table.
        numbers = series.to_numpy()
        return NotImplemented if numbers.nbytes <= _MIN_CHUNK_BYTES else (pl.Series, (series.name, numbers))
    if type(dtype) is pl.Object:
        return load_objects, (series.name, series.to_list())
    if not _fits_arrow(dtype) or _is_better_copied(series, series.n_chunks(), [dtype]):
        return NotImplemented
    if isinstance(dtype, pl.Enum) and hasattr(series.cat, "to"):
        # From Arrow, polars would translate every code.
        return load_enum, (series.to_physical(), dtype)
    # A table and not an array: polars keeps categories in the metadata of the field.
    tables = [pa.table(chunk.to_frame()) for chunk in series.get_chunks()]
    return load_series, (tables, series.name, flags["SORTED_ASC"], flags["SORTED_DESC"])


def _is_better_copied(data: Any, chunks: int, dtypes: list[Any]) -> bool:
    # polars pickles a slice of nested strings with all the text of its parent, and objects not at all.
    is_small = bool(data.estimated_size() <= chunks * _MIN_CHUNK_BYTES)
    return is_small and not any(dtype.is_nested() or type(dtype) is pl.Object for dtype in dtypes)


def _fits_arrow(dtype: Any) -> bool:
    if isinstance(dtype, (pl.List, pl.Array)):
        return _fits_arrow(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return all(_fits_arrow(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.Decimal):
        return dtype.precision is not None  # older releases leave it open, which Arrow cannot say
    return dtype.base_type().__name__ not in _NOT_ARROW


def load_series(tables: list[Any], name: str, ascending: bool, descending: bool) -> Any:
    series, *rest = (pl.from_arrow(table, rechunk=False).to_series() for table in tables)
    for chunk in rest:
        series.append(chunk)
    if ascending or descending:
        series = series.set_sorted(descending=descending)
    return series.alias(name)


def load_enum(codes: Any, dtype: Any) -> Any:
    return codes.cat.to(dtype)


def load_objects(name: str, objects: list[Any]) -> Any:
    return pl.Series(name, objects, dtype=pl.Object)
