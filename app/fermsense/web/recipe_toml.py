"""Formats a recipe as TOML that a user can copy from the report."""

import json
import re
from pathlib import Path

from pydantic_core import to_jsonable_python

from fermsense.model.recipe import Recipe

BARE_KEY_PATTERN = re.compile(r"[A-Za-z0-9_-]+")


def format_recipe(recipe: Recipe, table_path: Path | None) -> str:
    """Return the recipe's non-default fields as TOML. If `table_path` is set, its file name is the data source."""
    fields = recipe.model_dump(exclude_defaults=True, exclude_none=True, by_alias=True, exclude={"out"})
    # Always written, so that the recipe reproduces the model even if these defaults change.
    fields |= {"method": recipe.method, "seed": recipe.seed}
    if table_path:
        fields.pop("table", None)
        fields.pop("data", None)
        fields = {"table": table_path.name} | fields
    return "\n".join(_format_pair(key, value) for key, value in fields.items())


def format_toml_value(value: object) -> str:
    """Return `value` as TOML on one line, with dictionaries as inline tables."""
    match value:
        case dict():
            pairs = ", ".join(_format_pair(str(key), item) for key, item in value.items())
            return f"{{ {pairs} }}"
        case list() | tuple():
            return f"[{', '.join(map(format_toml_value, value))}]"
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)
        case _:
            return json.dumps(to_jsonable_python(value), ensure_ascii=False)


def _format_pair(key: str, value: object) -> str:
    formatted_key = key if BARE_KEY_PATTERN.fullmatch(key) else format_toml_value(key)
    return f"{formatted_key} = {format_toml_value(value)}"
