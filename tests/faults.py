"""Fault injection: kill a child process, or raise an error, at a selected file system call or S3 request."""

import io
import itertools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lda_stage
from lda_stage.cli.main import main

MUTATING_CALLS = ("replace", "link", "symlink", "unlink", "rmdir", "mkdir", "fsync", "utime")
# The fork server imports these once, instead of each child process. For the same reason, the entry points of the
# child processes are in this module and not in a test module.
_PRELOADED_MODULES = ["lda_stage.cli.commands", "lda_stage.export.delta", "lda_stage.output.saving"]
_PRELOADED_MODULES += ["dask.threaded", "pandas", "s3fs", "scipy.special"]


def intercept_calls(step, inject_fault, set_attribute=setattr, calls=MUTATING_CALLS):
    """Call `inject_fault` at `step`. Steps 2n and 2n + 1 are just before and just after the nth of `calls`."""
    counter = itertools.count()

    def wrap_call(call):
        def call_with_fault(*arguments, **options):
            if next(counter) == step:
                inject_fault()
            try:
                return call(*arguments, **options)
            finally:
                if next(counter) == step:
                    inject_fault()

        return call_with_fault

    for name in calls:
        set_attribute(os, name, wrap_call(getattr(os, name)))


def _call_and_exit_at_step(step, call, arguments, directory, environment):
    os.chdir(directory)
    os.environ.update(environment)
    intercept_calls(step, lambda: os._exit(9))
    call(*arguments)


def run_in_directory(directory, config_path):
    os.chdir(directory)
    os._exit(main(["run", config_path]))


def export_and_exit(*arguments):
    os._exit(main(["export", *arguments]))


def kill_at_step(step, *arguments, call=lda_stage.run):
    """Run `call` in a child process that exits at `step`. Return whether the child reached that step."""
    child = start_process(_call_and_exit_at_step, step, call, arguments, os.getcwd(), dict(os.environ))
    child.join()
    assert child.exitcode in (0, 9)
    return child.exitcode == 9


def start_process(call, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    child = context.Process(target=call, args=arguments)
    child.start()
    return child


def kill_at_request(server, step, *arguments, call):
    """Run `call` in a child process that is killed at `step`. Return whether the child reached that step.

    Steps 2n and 2n + 1 are just before and just after the nth request that modifies the bucket.
    """
    counter = itertools.count(0, 2)
    killed_steps = []
    lock = threading.Lock()

    def kill_child(environ):
        with lock:
            if environ["REQUEST_METHOD"] in ("GET", "HEAD"):
                return None
            if killed_steps:
                return 503  # The request was in flight when its process was killed.
            step_before_request = next(counter)
            if step - step_before_request not in (0, 1):
                return None
            environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)))
            killed_steps.append(step)
            child.kill()
            return 503 if step == step_before_request else None

    server.inject_fault = kill_child
    child = start_process(_call_and_exit_at_step, -1, call, arguments, os.getcwd(), dict(os.environ))
    child.join()
    time.sleep(0.03)  # Let the server finish the requests that it has received.
    server.inject_fault = None
    assert child.exitcode == (-9 if killed_steps else 0)
    return bool(killed_steps)


@contextmanager
def poll_concurrently(poll):
    """Call `poll` repeatedly on a thread while the block runs, and yield the list that collects its results."""
    results = []
    stop_event = threading.Event()

    def poll_until_stopped():
        interval_seconds = 0.002
        while not stop_event.wait(interval_seconds):
            start_time = time.perf_counter()
            results.append(poll())
            interval_seconds = max(time.perf_counter() - start_time, 0.002)  # Leave CPU for the S3 server.

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(poll_until_stopped)
        try:
            yield results
        finally:
            stop_event.set()
        future.result()
