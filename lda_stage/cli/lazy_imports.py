"""Lazy loading of modules that a dependency imports but a job never uses."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Importing any SciPy subpackage evaluates `from numpy import *`, which loads these, and through them unittest and
# pytest. That is over half of SciPy's import time.
_UNUSED_NUMPY_SUBMODULES = ("testing", "f2py", "char", "ctypeslib", "fft", "polynomial")


@dataclass
class _ImportBlocker:
    """An import finder that makes the import of `module_name` fail."""

    module_name: str

    def find_spec(self, name: str, *_: object) -> None:
        if name == self.module_name:
            raise ModuleNotFoundError(name)


@contextmanager
def block_import(module_name: str) -> Iterator[None]:
    """Make `module_name` appear uninstalled in this context, so that a library skips that optional dependency."""
    blocker = _ImportBlocker(module_name)
    sys.meta_path.insert(0, blocker)
    try:
        yield
    finally:
        sys.meta_path.remove(blocker)


def defer_numpy_submodules() -> None:
    """Register `_UNUSED_NUMPY_SUBMODULES` so that each is executed on its first attribute access."""
    import numpy

    for submodule_name in _UNUSED_NUMPY_SUBMODULES:
        module_name = f"numpy.{submodule_name}"
        module_spec = None if module_name in sys.modules else importlib.util.find_spec(module_name)
        if module_spec and module_spec.loader:
            module_spec.loader = importlib.util.LazyLoader(module_spec.loader)
            module = importlib.util.module_from_spec(module_spec)
            sys.modules[module_name] = module
            module_spec.loader.exec_module(module)
            setattr(numpy, submodule_name, module)
