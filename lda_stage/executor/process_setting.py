"""A reference-counted change to a process-wide setting."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager


class ProcessSetting:
    """Holds the context `change_setting()` open from the first `apply()` until the last one exits.

    Tasks finish in any order, and threadpoolctl lets only the thread that set a limit restore it. A dedicated thread
    therefore enters and exits the context.
    """

    def __init__(self, change_setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._change_setting = change_setting
        self._exit_stack = ExitStack()
        self._lock = threading.Lock()
        self._reference_count = 0

    @contextmanager
    def apply(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._owner_thread = ThreadPoolExecutor(1)  # created each time, because a fork does not copy threads
                self._owner_thread.submit(lambda: self._exit_stack.enter_context(self._change_setting())).result()
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    with self._owner_thread:
                        self._owner_thread.submit(self._exit_stack.close).result()
