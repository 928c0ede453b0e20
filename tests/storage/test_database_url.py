"""A malformed `database` setting is rejected before its password can reach a file name, a log or a message."""

import itertools
import json

import pytest

from fermsense.api.settings import ServiceSettings
from fermsense.core.errors import RecipeError
from fermsense.storage.database import Database
from fermsense.storage.database_url import parse_database_url

CONNECTION_STRINGS = [
    "host=127.0.0.1 user=user password=s3cret",
    "dbname=plant password = 's3cret/s3cret'",
    "host=/s3cret dbname=plant",
    "Server=127.0.0.1;Uid=user;Pwd=s3cret",
    "postgresql:/user:s3cret@127.0.0.1/plant",
    "postgresql//user:s3cret@127.0.0.1/plant",
    "postgresql:/127.0.0.1/s3cret",
    "user:s3cret@127.0.0.1/plant",
    "u:s3cret@127.0.0.1/plant",
]
MALFORMED_URLS = [
    "host=127.0.0.1 password=s3cret://",
    "sqlite://user:s3cret@127.0.0.1/plant",
    "postgresql://user:my@s3cret/s3cret@127.0.0.1/plant",
    "postgresql://user:my@s3cret?s3cret@127.0.0.1/plant",
    "postgresql://127.0.0.1:5432/plant?password=my@s3cret",
    "postgresql://127.0.0.1/plant?password=my&s3cret=s3cret",
    "postgresql://user@127.0.0.1/plant&password=s3cret",
    "postgresql://user%3As3cret@127.0.0.1/plant",
]


@pytest.mark.parametrize("setting", CONNECTION_STRINGS + MALFORMED_URLS)
def test_malformed_setting_is_rejected_without_quoting_it_or_creating_a_file(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RecipeError, match="postgresql://USER:PASSWORD@HOST/NAME") as error:
        Database(setting)
    assert "s3cret" not in str(error.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("setting", CONNECTION_STRINGS)
def test_connection_string_in_the_plant_file_is_rejected(setting, tmp_path):
    config_path = tmp_path / "plant.toml"
    config_path.write_text(f"[service]\ndatabase = {json.dumps(setting)}")
    with pytest.raises(RecipeError, match="must be a file path"):
        parse_database_url(ServiceSettings.from_sources(config=config_path).database.get_secret_value())


@pytest.mark.parametrize(
    "path",
    [
        "fermsense.db",
        "../plant data/100%.db",
        "/home/user@example.com/site=north/live.db",
        "/var/lib/postgresql/backup-2026-01-01T10:00.db",
        r"C:\Users\user@example.com\live.db",
        "d:/Users/user@example.com/live.db",
        r"\\?\C:\Users\user@example.com\live.db",
        r"\\server\share\live.db",
    ],
)
def test_file_path_is_accepted_unchanged(path):
    url = parse_database_url(path)
    assert (url.drivername, url.database) == ("sqlite", path)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("postgres://user:a%40b@127.0.0.1:5432/plant?sslmode=require", ("user", "a@b", "127.0.0.1")),
        ("postgresql://user:a/b+c?:=@[::1]/plant", ("user", "a/b+c?:=", "::1")),
        ("postgresql+psycopg://user@server:abc@localhost/plant", ("user@server", "abc", "localhost")),
        ("postgresql:///plant?host=/run/postgresql", (None, None, None)),
    ],
)
def test_unambiguous_url_is_accepted(setting, expected):
    url = Database(setting).engine.url  # The constructor does not connect.
    assert (url.username, url.password, url.host, url.database) == (*expected, "plant")


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:{}@127.0.0.1/plant",
        "postgresql://user@127.0.0.1:5432/plant?password={}",
        "postgresql://127.0.0.1?password={}",
    ],
)
def test_password_with_unescaped_delimiters_is_never_parsed_as_a_name(template):
    for delimiters in itertools.product("@/:?&=# ", repeat=3):
        try:
            url = parse_database_url(template.format("s3cret".join(["", *delimiters, ""])))
        except RecipeError:
            continue
        assert "s3cret" not in f"{url.username} {url.host} {url.database}"
