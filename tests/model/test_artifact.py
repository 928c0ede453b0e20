"""Saving and loading model files."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest

import fermsense
from fermsense.core.errors import ArtifactError
from tests.support import simulated_culture


@pytest.fixture
def model():
    return simulated_culture.train_model(batch_count=3)


@pytest.fixture
def artifact_path(model, tmp_path):
    path = tmp_path / "plant.joblib"
    model.save(path)
    return path


def collect_types(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return {type(value)}.union(*map(collect_types, children))


def test_artifact_contains_only_built_in_types(model, artifact_path):
    payload = joblib.load(artifact_path)
    assert collect_types(payload) <= {dict, list, str, bytes, int, float, bool, type(None)}
    assert payload["version"] == model.version
    assert payload["recipe"]["targets"] == simulated_culture.TARGETS
    assert payload["summary"]["ranges"]["air"] == [2, 2]
    assert list(artifact_path.parent.iterdir()) == [artifact_path]


def test_loading_never_runs_code(tmp_path):
    marker_path = tmp_path / "marker"

    class CreatesFileOnLoad:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    (tmp_path / "foreign.joblib").write_bytes(pickle.dumps(CreatesFileOnLoad()))
    with pytest.raises(ArtifactError, match="was not run"):
        fermsense.load(tmp_path / "foreign.joblib")
    assert not marker_path.exists()


def test_truncated_file_is_rejected(artifact_path):
    contents = artifact_path.read_bytes()
    for size in (0, 1, 100, len(contents) // 2, len(contents) - 1):
        artifact_path.write_bytes(contents[:size])
        with pytest.raises(ArtifactError, match="truncated"):
            fermsense.load(artifact_path)


def test_bit_flip_is_rejected_or_has_no_effect(model, artifact_path):
    contents, table = artifact_path.read_bytes(), simulated_culture.simulate_batch(100)[:20]
    expected, rejected_count = model.predict(table), 0
    for offset in np.random.default_rng(0).integers(len(contents), size=100):
        corrupted = bytearray(contents)
        corrupted[offset] ^= 4
        artifact_path.write_bytes(corrupted)
        try:
            assert fermsense.load(artifact_path).predict(table).equals(expected)
        except ArtifactError:
            rejected_count += 1
    assert rejected_count > 90


@pytest.mark.parametrize(
    ("contents", "message"),
    [({"weights": [1]}, "not a fermsense model"), (np.ones(3), "not a fermsense"), ({"fermsense_format": 99}, "newer")],
)
def test_unknown_or_newer_format_is_rejected(tmp_path, contents, message):
    joblib.dump(contents, tmp_path / "foreign.joblib")
    with pytest.raises(ArtifactError, match=message):
        fermsense.load(tmp_path / "foreign.joblib")


def test_failed_save_preserves_the_previous_file(model, artifact_path, monkeypatch):
    def dump_to_full_disk(_, file):
        file.write(b"partial")
        raise OSError("No space left on device")

    previous_contents = artifact_path.read_bytes()
    monkeypatch.setattr(joblib, "dump", dump_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(artifact_path)
    assert artifact_path.read_bytes() == previous_contents
    assert list(artifact_path.parent.iterdir()) == [artifact_path]
