"""The CLI defers modules that its dependencies import, and they still work when accessed."""

import subprocess
import sys


def test_scipy_import_does_not_execute_deferred_submodules():
    script = """
import sys
from lda_stage.cli.lazy_imports import defer_numpy_submodules
defer_numpy_submodules()
import numpy, scipy.linalg, scipy.sparse, scipy.special
print("unittest" in sys.modules, "numpy.f2py.f2py2e" in sys.modules)
print(numpy.testing.assert_equal.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False False\nassert_equal\n"


def test_start_up_skips_jinja_and_garbage_collection():
    script = """
import gc, sys
from lda_stage.cli.process import configure_process
from lda_stage.config import load_config
config = load_config({"input": {"path": "in", "label": "y", "features": "x*"}, "output": {"path": "out"}})
gc.collect()
collection_phases = []
gc.callbacks.append(lambda phase, info: collection_phases.append(phase))
configure_process(config)
print(len(collection_phases), gc.isenabled(), gc.get_freeze_count() > 10_000)
print("dask.threaded" in sys.modules, "jinja2" in sys.modules)
import jinja2
print(jinja2.Template("{{ 1 + 1 }}").render())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 True True\nTrue False\n2\n"
