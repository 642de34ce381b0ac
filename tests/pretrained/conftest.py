import shutil

import pytest

from tests.pretrained import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def base_copy(base, tmp_path):
    """A copy of the tiny model that a test may edit."""
    return shutil.copytree(base, tmp_path / "base")
