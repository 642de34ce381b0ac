"""Stored results are deleted only under the lock, and only after the settings are checked."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from filelock import FileLock

from captioner.config import Config
from captioner.config.search import DEFAULT_OPTIONS
from captioner.data.dataset import Split
from captioner.errors import InputError
from captioner.evaluation.evaluated_models import acquire_results_directory
from tests.tiny import read_directory


def write_results(directory, digests, beam_sizes=(1,)):
    """Writes one cell for each model that has none, as a run's final sweep does."""
    model = SimpleNamespace(precision="float32")
    models = {
        digest: [SimpleNamespace(digest=digest, config=Config(), model=model)] for digest in digests
    }
    split, settings = Split.from_columns([], [], [], []), {"beam_sizes": beam_sizes}
    with acquire_results_directory(
        directory, ["cells"], models, split, settings, DEFAULT_OPTIONS, replace=True
    ):
        for number, digest in enumerate(digests, 1):
            path = directory / f"cells/{number}-stage/digest"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(digest)


def read_cells(directory):
    return [path.read_text() for path in sorted(directory.glob("cells/*/digest"))]


def test_refused_sweep_deletes_nothing(tmp_path):
    write_results(tmp_path, ["a", "b"])
    before = read_directory(tmp_path)
    with pytest.raises(InputError, match="beam_sizes"):
        write_results(tmp_path, ["a", "c"], beam_sizes=(2,))
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another run"):
        write_results(tmp_path, ["a", "c"])
    assert read_directory(tmp_path) == before


def test_interrupted_deletion_leaves_no_stale_results(tmp_path, monkeypatch):
    write_results(tmp_path, ["a", "b", "c"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.rmtree", Mock(side_effect=KeyboardInterrupt))
        write_results(tmp_path, ["a", "d"])
    write_results(tmp_path, ["a", "d"])
    assert read_cells(tmp_path) == ["a", "d"]
