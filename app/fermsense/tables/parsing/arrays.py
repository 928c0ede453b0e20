"""Operations on Arrow arrays of cells that avoid copying a whole column."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

SLICE_LENGTH = 1 << 17
DICTIONARY_STRING = pa.dictionary(pa.int32(), pa.string())
"""Dictionary-encoded text, which suits the repeated tags and timestamps of a long-format table."""

type Cells = pa.Array | pa.ChunkedArray
type Indices = NDArray[np.signedinteger]
type Mask = NDArray[np.bool_]
type Floats = NDArray[np.float64]


class FactorizedCells(NamedTuple):
    uniques: pa.Array
    codes: Indices
    """Each row's index into `uniques`."""


def decode_dictionary(cells: Cells) -> Cells:
    """Return dictionary-encoded `cells` as plain strings, and any others unchanged."""
    return cells.cast(pa.string()) if cells.type == DICTIONARY_STRING else cells


def factorize_cells(cells: Cells) -> FactorizedCells:
    """Return the unique text cells and each row's code, so that each value is parsed once. Null becomes ""."""
    if cells.null_count:
        cells = decode_dictionary(cells).fill_null("")
    encoded = cells if cells.type == DICTIONARY_STRING else pc.dictionary_encode(cells)
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    codes = encoded.indices.to_numpy()
    # The dictionary of a slice still holds the values of the removed rows, such as the header.
    is_used = np.zeros(len(encoded.dictionary), bool)
    is_used[codes] = True
    if is_used.all():
        return FactorizedCells(encoded.dictionary, codes)
    new_codes = np.cumsum(is_used, dtype=np.int32) - 1
    return FactorizedCells(encoded.dictionary.filter(is_used), new_codes[codes])


def sample_cells(cells: Cells, count: int = 200) -> Cells:
    """Return at most `count` cells: a quarter from the start, and the rest evenly spaced over the column."""
    if len(cells) <= count:
        return decode_dictionary(cells)
    head_count = count // 4
    spaced_rows = np.linspace(head_count, len(cells) - 1, count - head_count).astype(int)
    return take_cells(cells, np.r_[:head_count, spaced_rows])


def take_cells(cells: Cells, rows: Indices) -> pa.Array:
    """Return the cells at the ascending indices `rows`. `ChunkedArray.take` would first copy the whole column."""
    if isinstance(cells, pa.Array):
        return decode_dictionary(cells.take(rows))
    if len(rows) <= 8 * cells.num_chunks:
        return pa.array([cells[row].as_py() for row in rows.tolist()], decode_dictionary(cells[:0]).type)
    offsets = np.cumsum([0, *map(len, cells.chunks)])
    rows_by_chunk = np.split(rows, np.searchsorted(rows, offsets[1:]))
    return pa.concat_arrays(
        [
            decode_dictionary(chunk.take(chunk_rows - offset))
            for chunk, offset, chunk_rows in zip(cells.chunks, offsets, rows_by_chunk, strict=False)
            if len(chunk_rows)
        ]
    )


def iterate_slices(cells: Cells) -> Iterator[tuple[slice, pa.Array]]:
    """Yield each row range with its cells, in slices small enough for temporary buffers to be reused."""
    for start in range(0, len(cells), SLICE_LENGTH):
        rows = slice(start, start + SLICE_LENGTH)
        chunk = decode_dictionary(cells[rows])
        yield rows, chunk.combine_chunks() if isinstance(chunk, pa.ChunkedArray) else chunk


def get_byte_lengths(cells: pa.Array) -> NDArray[np.int32]:
    """Return each cell's length in bytes, or 0 for null."""
    return np.asarray(pc.binary_length(cells).fill_null(0))
