"""A start-up optimization that depends on undocumented behaviour of pyarrow."""

from lda_stage.cli.lazy_imports import block_import


def disable_pandas_detection() -> None:
    """Stop pyarrow from importing pandas, which it does only to test whether an argument is a Series.

    pyarrow attempts the import once and caches a failure. Other code can still import pandas afterwards.
    """
    import pyarrow

    with block_import("pandas"):
        pyarrow.array([])
