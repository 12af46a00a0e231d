"""Provide the fixtures of the documentation and example tests."""

import os
import shutil

import pytest

from tests.helpers import (
    ROOT,
)
from tests.project.helpers import BIN_DIRECTORY


@pytest.fixture
def project_directory():
    shutil.copytree(ROOT / "configs", "configs")
    os.symlink(BIN_DIRECTORY.parent, ".venv")
