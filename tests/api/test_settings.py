"""Precedence and validation of the service settings."""

import subprocess
import traceback

import pytest

from fermsense.api.settings import ServiceSettings
from fermsense.core.errors import RecipeError
from tests.support.server import FERMSENSE_EXECUTABLE, build_environment

SECRET = "s3cret-of-valid-length"


def test_flag_overrides_environment_which_overrides_file(tmp_path, monkeypatch):
    (tmp_path / "plant.toml").write_text('[service]\nport = 1\nworkers = 1\nmodels = "trained"\n[sources]\n')
    for name, value in {"CONFIG": tmp_path / "plant.toml", "PORT": 2, "WORKERS": 2}.items():
        monkeypatch.setenv(f"FERMSENSE_{name}", str(value))
    settings = ServiceSettings.from_sources(port=3, workers=None)
    assert (settings.port, settings.workers, settings.models) == (3, 2, tmp_path / "trained")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (f'write_key = "{SECRET}"', "write_key: unknown key"),
        (f'write_keys = [["{SECRET}"]]', r"write_keys\[0\]: "),
        (f'read_keys = {{ historian = "{SECRET}" }}', "read_keys: "),
        (f'keys_file = "{SECRET}"', "keys_file: "),
        (f'database = ["postgresql://user:{SECRET}@127.0.0.1/plant"]', "database: "),
    ],
)
def test_validation_error_names_the_setting_but_not_its_value(tmp_path, line, expected_message):
    (tmp_path / "plant.toml").write_text(f"[service]\n{line}\n")
    with pytest.raises(RecipeError, match=expected_message) as error:
        ServiceSettings.from_sources(config=tmp_path / "plant.toml")
    assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "env", "expected_message"),
    [
        (["--host", "0.0.0.0"], {}, "--no-keys"),
        ([], {"FERMSENSE_WRITE_KEYS": "s3cret"}, "at least 16"),
        (["--keys-file", "invalid"], {}, "Line 1"),
        (["--config", "invalid"], {}, "TOML"),
        (["--tls-cert", "invalid"], {}, "PEM"),
        ([], {"FERMSENSE_PORT": "s3cret"}, "port: "),
        (["--database", "postgresql://user:s3cret@127.0.0.1:port/plant"], {}, "URL"),
    ],
)
def test_invalid_setting_exits_with_one_line_and_no_secret(tmp_path, arguments, env, expected_message):
    (tmp_path / "invalid").write_text(f"{SECRET}\n")
    command = [FERMSENSE_EXECUTABLE, "serve", *arguments]
    environment = build_environment(FERMSENSE_PORT="0") | env
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert expected_message in line
    assert "s3cret" not in line
