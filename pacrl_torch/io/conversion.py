"""From a reader's array to a column of numbers or text, with its blanks."""

import unicodedata
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .readers.base import Array

PADDING = " \t\n\r\u00a0\u200b\ufeff"
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
TEXTS = (pa.string().id, pa.large_string().id)
HEAD = 20  # cells on which a conversion is tried first, since it is slow to fail


class Column(NamedTuple):
    """`values`, (n, ...) numbers or (n,) text, and which of the n cells are `blank`."""

    values: np.ndarray
    blank: np.ndarray

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "O"


def is_text(array: Array) -> bool:
    """Whether a `simplified` array holds text."""
    return not isinstance(array, np.ndarray) and array.type.id in TEXTS


def simplified(name: str, array: Array) -> Array:
    """Numbers and lists as they are. All else, such as dates and decimals, becomes Arrow's text."""
    if isinstance(array, np.ndarray):
        if array.ndim == 0:
            raise ValueError(f"{name!r} is a single value: it needs one entry for each row.")
        if array.dtype.kind in "OSU" and array.ndim == 1:
            return _spelled(array.tolist())
        if array.dtype.kind not in "biuf":
            raise ValueError(
                f"{name!r} has the type {array.dtype}: store numbers, or one name a row."
            )
        return array
    kind = array.type
    if _is_number(kind) or is_text(array) or isinstance(kind, LISTS):
        return array
    if isinstance(kind, pa.BaseExtensionType) and isinstance(kind.storage_type, LISTS):  # a tensor
        return array.cast(kind.storage_type)
    if "binary" in str(kind) or pa.types.is_nested(kind):
        raise ValueError(f"{name!r} holds raw bytes or maps ({kind}): store numbers instead.")
    if "extension<" in str(kind):  # such as a UUID, or an interval of pandas
        return _spelled(array.to_pylist())
    return array.cast(pa.large_string())


def as_column(name: str, array: Array) -> Column:
    """A `simplified` array in NumPy. Text loses its padding, and has its accents composed."""
    if isinstance(array, np.ndarray):
        values, blank = np.ma.getdata(array), np.zeros(len(array), dtype=bool)
        if np.ma.is_masked(array):
            blank |= np.ma.getmaskarray(array).reshape(len(array), -1).any(1)
        dtype = np.float64 if values.itemsize > 8 else values.dtype.newbyteorder("=")  # for torch
        return Column(values.astype(dtype, copy=False), blank)
    if is_text(array):
        cells = pc.unique(array)
        clean = [unicodedata.normalize("NFC", c or "").strip(PADDING) for c in cells.to_pylist()]
        distinct, places = np.array(clean, dtype=object), _in_numpy(pc.index_in(array, cells))
        return Column(distinct[places], (distinct == "")[places])
    if not array.null_count:
        return Column(_numbers(name, array), np.zeros(len(array), dtype=bool))
    blank = _in_numpy(array.is_null())
    filled = _numbers(name, array.drop_null(), np.flatnonzero(~blank))
    values = np.zeros((len(array), *filled.shape[1:]), filled.dtype)
    values[~blank] = filled
    return Column(values, blank)


def plain_numbers(text: Array, mark: str) -> Array:
    """Text as numbers or truth values, if every cell is plainly one. Otherwise the text itself.

    ``mark`` is the decimal mark, or "" if it is unknown.
    """
    if mark != "." and pc.any(pc.match_substring(text, ".")).as_py():
        return text
    pointed = pc.replace_substring(text, ",", ".") if mark == "," else text
    for kind in (pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            if len(text) > 50 * HEAD:
                pointed[:HEAD].cast(kind)
            return pointed.cast(kind)
    return text


def whole_numbers(text: Array) -> Array:
    """Text as integers, if that loses nothing, as it would of 007. Otherwise the text itself."""
    with suppress(pa.ArrowInvalid):
        text[:HEAD].cast(pa.int64())
        if (numbers := text.cast(pa.int64())).cast(text.type).equals(text):
            return numbers
    return text


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _spelled(cells: list[object]) -> Array:
    decoded = (cell.decode() if isinstance(cell, bytes) else cell for cell in cells)
    return pa.array([None if cell is None else str(cell) for cell in decoded], pa.large_string())


def _numbers(name: str, array: Array, rows: np.ndarray | None = None) -> np.ndarray:
    """The numbers of these ``rows``. Lists, and lists of lists, give further axes."""
    shape = [len(array)]
    while isinstance(array.type, LISTS):
        sizes = _in_numpy(pc.list_value_length(array).fill_null(0))
        if (uneven := sizes != sizes[:1]).any():
            place = uneven.argmax() // (len(sizes) // shape[0])
            raise ValueError(
                f"{name!r} has lists of unequal length, first in row "
                f"{(place if rows is None else rows[place]) + 1}: give every row the same number "
                "of coordinates."
            )
        array, shape = pc.list_flatten(array), [*shape, int(sizes.max(initial=0))]
    if array.null_count or not _is_number(array.type):
        try:
            array = array.cast(pa.float64(), safe=False).fill_null(np.nan)
        except pa.ArrowException:
            raise ValueError(f"{name!r} has lists of {array.type}: store numbers.") from None
    return _in_numpy(array).reshape(shape)


def _in_numpy(numbers: Array) -> np.ndarray:
    """Arrow's own `to_numpy` imports pandas, which takes longer than most files do."""
    if numbers.type == pa.bool_():
        return _in_numpy(numbers.cast(pa.uint8())).view(bool)
    chunked = isinstance(numbers, pa.ChunkedArray)
    return np.from_dlpack(numbers.combine_chunks() if chunked else numbers)
