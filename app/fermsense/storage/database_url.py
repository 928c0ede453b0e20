"""Parses the `database` setting. No message quotes it, because it may contain a password."""

import re

import sqlalchemy as sa

from fermsense.core.errors import RecipeError

INVALID_URL_MESSAGE = (
    "The database URL is invalid. The format is postgresql://USER:PASSWORD@HOST/NAME, with the password"
    " percent-encoded: write @ as %40, / as %2F and & as %26."
)
_INVALID_SETTING_MESSAGE = (
    "The database must be a file path, sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME."
    " Use sqlite:///FILE for a path that resembles a connection string."
)

_WINDOWS_DRIVE = re.compile(r"^(\\\\\?\\)?[A-Za-z]:[\\/]")
# Not anchored, because a setting from the plant file is prefixed with that file's directory.
_CONNECTION_STRING = re.compile(
    r"""
    (password|pwd|\b(host|hostaddr|dbname|user|service)) \s* =  # Keyword/value syntax.
    | \b postgres(ql)?(\+\w+)? :                                # A URL with a mistyped ://.
    | : .* @                                                    # USER:PASSWORD@HOST.
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# In any other URL, part of a password can be parsed as the host or database name, which the driver's errors quote.
_UNAMBIGUOUS_POSTGRESQL_URL = re.compile(
    r"""
    [\w+]+://
    (?! .* password= .* @)     # An @ in a password parameter would be parsed as the end of the credentials.
    ([^:/?]* (:[^@]*)? @)?     # User and password.
    [^@?=]*                    # Host, port and database name.
    (\? [^@]*)?                # Query.
    """,
    re.VERBOSE | re.DOTALL,
)


def parse_database_url(setting: str) -> sa.URL:
    """Return the URL for `setting`, a file path or a URL, with `sqlite` or `postgresql` as its driver name.

    Raise `RecipeError` if a password in `setting` could become part of a file, user, host or database name.
    """
    if "://" not in setting:
        if _CONNECTION_STRING.search(_WINDOWS_DRIVE.sub("", setting)):
            raise RecipeError(_INVALID_SETTING_MESSAGE)
        return sa.URL.create("sqlite", database=setting)
    try:
        url = sa.make_url(setting)
    except sa.exc.ArgumentError, ValueError:
        raise RecipeError(INVALID_URL_MESSAGE) from None
    if url.get_backend_name() == "sqlite" and not (url.username or url.password or url.host or url.port):
        return url.set(drivername="sqlite")
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise RecipeError(_INVALID_SETTING_MESSAGE)
    if not _UNAMBIGUOUS_POSTGRESQL_URL.fullmatch(setting) or ":" in (url.username or ""):
        raise RecipeError(INVALID_URL_MESSAGE)
    return url.set(drivername="postgresql")
