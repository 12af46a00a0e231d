"""Run shell commands in the project's environment, and extract code blocks from the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import (
    ROOT,
)

BIN_DIRECTORY = Path(sys.executable).parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
ENVIRONMENT |= {"PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def run_shell(command, **variables):
    process = subprocess.run(["sh", "-ec", command], env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
