"""Reads and validates configuration: recipes, plant files and service settings."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import ErrorDetails

from fermsense.core.errors import RecipeError

MAX_LOCATION_PART_LENGTH = 200
_MESSAGES = {"extra_forbidden": "unknown key", "missing": "a value is required"}


class ConfigSection(BaseModel):
    """An immutable TOML table in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def format_location(parts: Iterable[str | int]) -> str:
    """Return the path of a nested value, such as `[3].readings.ph`."""
    texts = (f"[{part}]" if isinstance(part, int) else f".{part[:MAX_LOCATION_PART_LENGTH]}" for part in parts)
    return "".join(texts).removeprefix(".")


def format_validation_errors(errors: Iterable[ErrorDetails]) -> str:
    """Return pydantic's `errors` as `location: message; ...`. It never quotes an input, which may be a secret."""
    texts = []
    for error in errors:
        message = _MESSAGES.get(error["type"], error["msg"].removeprefix("Value error, ").rstrip("."))
        texts.append(f"{format_location(error['loc'])}: {message}".removeprefix(": "))
    return "; ".join(texts)


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of the TOML file at `path`."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise RecipeError(f"{path} is not TOML: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " Text with backslashes needs 'single quotes'." if re.search("scaped|hex value", error.msg) else ""
        raise RecipeError(f"{path} is not TOML: {error}.{hint}") from None
