"""Anonymous files in TMPDIR, for data that is too large for memory."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa

from lda_stage.filesystem.error_translation import is_disk_full


def create_temporary_file(
    exit_stack: ExitStack, open_sink: Callable[[str, str], Any], size: int = 0
) -> tuple[Any, pa.NativeFile]:
    """Return a writable and a readable handle of a new file of `size` bytes.

    `open_sink` opens the writable handle, and `exit_stack` closes it. The readable handle closes when it is
    garbage-collected. The file is unlinked, so a killed process leaves no file.
    """
    with tempfile.NamedTemporaryFile(prefix="lda-stage-") as named_file:
        sink = exit_stack.enter_context(open_sink(named_file.name, "wb"))
        named_file.truncate(size)  # Arrow records the size of a file when it opens it.
        return sink, pa.OSFile(named_file.name)


@contextmanager
def attribute_errors_to_tmpdir() -> Iterator[None]:
    """Set TMPDIR as the file name of a disk-full error, which would otherwise be attributed to the output."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            error.filename = f"{tempfile.gettempdir()} (TMPDIR)"
        raise
