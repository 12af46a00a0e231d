"""Fisher's linear discriminant analysis as an out-of-core batch stage."""

import importlib
from typing import TYPE_CHECKING, Any

from lda_stage.errors import CheckError, ConfigError, DataError, RetryError, StageError
from lda_stage.version import VERSION as __version__

if TYPE_CHECKING:
    from lda_stage.api import Result, fit, plan, run, transform, tune
    from lda_stage.model import Model
    from lda_stage.output.model_files import load
    from lda_stage.output.saving import save
    from lda_stage.tuning.result import Tuning

__all__ = [
    "CheckError",
    "ConfigError",
    "DataError",
    "Model",
    "Result",
    "RetryError",
    "StageError",
    "Tuning",
    "__version__",
    "fit",
    "load",
    "plan",
    "run",
    "save",
    "transform",
    "tune",
]

_LAZY_MODULES = {  # the defining module of each lazily imported name, where it is not `api`
    "Model": "model",
    "Tuning": "tuning.result",
    "load": "output.model_files",
    "save": "output.saving",
}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that `--help` requires no numerical library and `load` requires no Dask."""
    if name not in __all__:
        raise AttributeError(f"module 'lda_stage' has no attribute {name!r}")
    module_name = _LAZY_MODULES.get(name, "api")
    return getattr(importlib.import_module(f"lda_stage.{module_name}"), name)
