"""A limit of one BLAS thread per task. Dask supplies the parallelism, and BLAS results vary with the thread count."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import numpy  # noqa: F401  (only a loaded BLAS can be limited)
from threadpoolctl import ThreadpoolController

from lda_stage.executor.process_setting import ProcessSetting


@cache
def _find_blas_libraries(is_scipy_loaded: bool) -> ThreadpoolController:
    """Cached per `is_scipy_loaded`, because the library search takes milliseconds and scipy loads a second BLAS."""
    return ThreadpoolController().select(user_api="blas")


def _limit_loaded_libraries() -> AbstractContextManager[object]:
    return _find_blas_libraries("scipy.linalg" in sys.modules).limit(limits=1)


_BLAS_LIMIT = ProcessSetting(_limit_loaded_libraries)
_SCIPY_BLAS_LIMIT = ProcessSetting(_limit_loaded_libraries)  # scipy may be loaded while `_BLAS_LIMIT` is applied


@contextmanager
def limit_blas_threads(with_scipy: bool = False) -> Iterator[None]:
    """Limit BLAS to one thread. `with_scipy` first imports scipy.linalg, because only a loaded BLAS can be limited."""
    if with_scipy:
        import scipy.linalg  # noqa: F401
    # The limit of OpenBLAS is process-wide. That of MKL is per thread, so the calling thread sets it too.
    with (
        _BLAS_LIMIT.apply(),
        _SCIPY_BLAS_LIMIT.apply() if "scipy.linalg" in sys.modules else nullcontext(),
        _limit_loaded_libraries(),
    ):
        yield
