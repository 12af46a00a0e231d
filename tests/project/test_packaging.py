"""Test the installed package."""

from pathlib import Path

import pytest

from tests.helpers import (
    ROOT,
    make_iris_table,
    write_config,
    write_parquet,
)
from tests.project.helpers import run_shell


@pytest.mark.slow
def test_wheel_contains_all_runtime_files():
    run_shell(f"python -m pip install --quiet --no-deps --target installed {ROOT}")
    write_parquet(make_iris_table())
    script = f"import lda_stage; lda_stage.run({write_config(output__report=True)!r}); print(lda_stage.__file__)"
    assert "/installed/" in run_shell(f'python -c "{script}"', PYTHONPATH="installed")
    assert not Path("installed/pipeline").exists()
