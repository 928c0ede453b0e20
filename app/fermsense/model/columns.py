"""Converts the columns of a tidy table to arrays. An invalid column raises `TableError`."""

from collections.abc import Iterable
from difflib import get_close_matches

import numpy as np
lazy import pandas as pd

from fermsense.core.arrays import BoolArray, FloatArray, IntArray
from fermsense.core.errors import TableError
from fermsense.model.recipe import Recipe

CONFIRMED_SUFFIX = "_confirmed"
UNKNOWN_CATEGORY_CODE = -1.0
"""The code of a category that training never saw."""


def require_columns(table: pd.DataFrame, names: Iterable[str]) -> None:
    """Raise `TableError` if `table` has a duplicate column name or lacks one of `names`."""
    if not table.columns.is_unique:
        raise TableError(f"The table has two columns named {table.columns[table.columns.duplicated()][0]!r}.")
    for name in names:
        if name not in table.columns:
            column_names = {str(column).lower(): str(column) for column in table.columns}
            matches = get_close_matches(name.lower(), column_names, n=1)
            if matches:
                raise TableError(f"The table has no column {name!r}. Did you mean {column_names[matches[0]]!r}?")
            raise TableError(f"The table has no column {name!r}. It has {', '.join(column_names.values())}.")


def get_numeric_column(table: pd.DataFrame, name: str) -> FloatArray:
    """Return the column `name` as [rows], with NaN for an empty or infinite cell. An absent column is all NaN."""
    if name not in table.columns:
        return np.full(len(table), np.nan)
    column = table[name]
    if column.dtype.kind in "mM":
        raise TableError(f"Column {name!r} holds dates or durations, where plain numbers are needed.")
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    is_text = np.isnan(values) & column.notna().to_numpy()
    if is_text.any():
        row = int(is_text.argmax())
        raise TableError(f"Column {name!r} holds {column.iloc[row]!r} in data row {row + 1}, where a number is needed.")
    return np.where(np.isfinite(values), values, np.nan)


def format_category(value: object) -> str:
    """Return a category's name, which is the same for 7, 7.0 and "7"."""
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip()


def encode_columns(table: pd.DataFrame, names: list[str], categories: dict[str, list[str]]) -> FloatArray:
    """Return [rows, names]. A categorical column holds each value's index in `categories[name]`."""
    matrix = np.empty((len(table), len(names)))
    for index, name in enumerate(names):
        if name in categories and name in table.columns:
            matrix[:, index] = _encode_categorical_column(table[name], categories[name])
        else:
            matrix[:, index] = get_numeric_column(table, name)
    return matrix


def read_confirmed(table: pd.DataFrame, targets: list[str]) -> BoolArray:
    """Return [rows, targets]: where the optional column `T_confirmed` is 1."""
    confirmed = np.zeros((len(table), len(targets)), bool)
    for index, target in enumerate(targets):
        if (name := target + CONFIRMED_SUFFIX) in table.columns:
            values = np.nan_to_num(get_numeric_column(table, name))
            if len(invalid_rows := np.flatnonzero((values != 0) & (values != 1))):
                row = invalid_rows[0]
                raise TableError(f"Column {name!r} holds {values[row]:g} in data row {row + 1}. Use 1, 0 or no value.")
            confirmed[:, index] = values == 1
    return confirmed


def group_rows_by_batch(table: pd.DataFrame, time_h: FloatArray) -> dict[str, IntArray]:
    """Return each batch's row indices from inoculation on, in time order. A row needs a batch and a time."""
    batch_codes, batch_names = pd.factorize(table["batch"])
    rows = np.flatnonzero((batch_codes >= 0) & (time_h >= 0))
    if not len(rows):
        return {}
    rows = rows[np.lexsort((time_h[rows], batch_codes[rows]))]
    groups = np.split(rows, np.flatnonzero(np.diff(batch_codes[rows])) + 1)
    return {str(batch_names[int(batch_codes[group[0]])]): group for group in groups}


def add_constant_columns(table: pd.DataFrame, recipe: Recipe) -> pd.DataFrame:
    """Return `table` with a column for each constant that it lacks and that `recipe` lists by batch."""
    if isinstance(recipe.constants, list) or "batch" not in table.columns:
        return table
    table, batch_names = table.copy(deep=False), table["batch"].astype(str)
    for name in recipe.constant_names:
        if name not in table.columns:
            table[name] = batch_names.map({batch: values.get(name) for batch, values in recipe.constants.items()})
    return table


def _encode_categorical_column(column: pd.Series, categories: list[str]) -> FloatArray:
    value_indices, unique_values = pd.factorize(column)
    codes_by_name = {name: code for code, name in enumerate(categories)}
    codes = [codes_by_name.get(format_category(value), UNKNOWN_CATEGORY_CODE) for value in unique_values]
    # An empty cell has the index -1, which selects the NaN.
    encoded: FloatArray = np.array([*codes, np.nan])[value_indices]
    return encoded
