"""The undocumented pyarrow behaviour on which the program's start-up time depends."""

import subprocess
import sys


def test_pyarrow_does_not_import_pandas_after_detection_is_disabled():
    script = """
import sys
from lda_stage.cli.pyarrow_compat import disable_pandas_detection

disable_pandas_detection()
import pyarrow

pyarrow.array([1, 2])
assert "pandas" not in sys.modules
import pandas
"""
    subprocess.run([sys.executable, "-c", script], check=True)
