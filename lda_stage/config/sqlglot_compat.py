"""Limits on the size of a predicate, and the recursion depth that sqlglot requires at those limits (undocumented)."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_OPERATORS = 1000
MAX_DEPTH = 50

_FRAMES_PER_NESTING_LEVEL = 30  # the parser uses 25 for each level of parentheses
_FRAMES_PER_OPERATOR = 4
_RECURSION_LIMIT_LOCK = threading.RLock()


@contextmanager
def raise_recursion_limit() -> Iterator[None]:
    """Temporarily raise Python's recursion limit, so that sqlglot can process any predicate within the limits."""
    with _RECURSION_LIMIT_LOCK:
        previous_limit = sys.getrecursionlimit()
        extra_frames = _FRAMES_PER_NESTING_LEVEL * MAX_DEPTH + _FRAMES_PER_OPERATOR * MAX_OPERATORS
        sys.setrecursionlimit(previous_limit + extra_frames)
        try:
            yield
        finally:
            sys.setrecursionlimit(previous_limit)
