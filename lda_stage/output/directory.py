"""Locking an output directory, publishing runs to it atomically, and deleting the runs that it no longer retains."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from lda_stage.errors import CheckError, ConfigError, DataError, RetryError, StageError, format_names
from lda_stage.filesystem import StoragePath
from lda_stage.filesystem.error_translation import is_disk_full
from lda_stage.filesystem.local import is_temporary_name
from lda_stage.filesystem.path import SYSTEM_NAMES
from lda_stage.output.manifest import read_intact_manifest, read_manifest
from lda_stage.output.runs import RUN_ID, RejectedRunDirectory, RunDirectory
from lda_stage.output.state import EMPTY_STATE, State, read_state

log = logging.getLogger(__name__)

# This file is written first, and marks a directory as an output. On a local disk it is also the lock file.
MARKER_FILE = ".lda-stage"
_IN_PROGRESS_SECONDS = 24 * 3600  # on an object store, an unpublished run younger than this may be in progress


@contextmanager
def lock_output(path: StoragePath) -> Iterator[OutputDirectory]:
    """Lock the output directory `path` for the block, and recover from an interrupted run."""
    require_owned_output(path)
    with (path / MARKER_FILE).acquire_exclusive_lock():
        output = OutputDirectory(path)
        output.recover_from_interruption()
        yield output


def mark_output(path: StoragePath) -> None:
    """Create the marker file in `path` and release the lock, so that `tune` and a run do not block each other."""
    require_owned_output(path)
    if not (path / MARKER_FILE).stat():
        with suppress(RetryError), (path / MARKER_FILE).acquire_exclusive_lock():
            pass


def require_owned_output(path: StoragePath) -> None:
    """Raise ConfigError unless `path` is absent, an empty directory or an output of lda-stage."""
    if path.is_file():
        raise ConfigError(f"The output {path} is a file. Set output.path to a new or empty directory.")
    names = [name for name in path.list_names() if name not in SYSTEM_NAMES]
    if names and not (path / MARKER_FILE).stat():
        with suppress(DataError):
            if read_state(path) != EMPTY_STATE:  # the output was copied without its hidden files
                return
        raise ConfigError(
            f"The output {path} contains files that lda-stage did not write: {format_names(sorted(names), 3)}. "
            "Set output.path to a new or empty directory."
        )


def require_path_outside_outputs(path: StoragePath, unmarked_output: StoragePath | None = None) -> None:
    """Raise ConfigError if `path` is inside an output directory, because published runs are immutable.

    `unmarked_output` is an output directory that may not have its marker file yet.
    """
    for directory in path.resolve().get_ancestors():
        with suppress(PermissionError):  # a policy often grants access only below a prefix
            has_marker = (directory / MARKER_FILE).stat() is not None
            if has_marker or (unmarked_output and str(directory) == str(unmarked_output.resolve())):
                raise ConfigError(f"{path} is inside the output directory {directory}. Choose a path outside it.")


class OutputDirectory:
    """An output directory that `lock_output` has locked."""

    def __init__(self, path: StoragePath) -> None:
        self.path = path
        # The stat precedes the read, so that a write between the two makes `compare_and_swap` fail.
        self._state_file_info = (path / "state.json").stat()
        self.state = read_state(path)
        self._has_pending_write = False  # a request to replace state.json has no response, so it may still commit
        if self._state_file_info is None and not path.is_remote and {"current", "fitted"} & {*path.list_names()}:
            raise DataError(f"{path} has published runs but no state.json. Restore it, or use another output.path.")

    def recover_from_interruption(self) -> bool:
        """Delete temporary files and update the symbolic links. Return whether links are supported."""
        temporary_directory = self.path / "tmp"
        if not self.path.is_remote:
            for name in filter(is_temporary_name, temporary_directory.list_names()):
                (temporary_directory / name).delete()
        supports_links = True
        for link_name, run_id in (("current", self.state.current), ("fitted", self.state.fitted)):
            target = run_id and f"runs/{run_id}"
            supports_links &= (self.path / link_name).set_symlink(target, temporary_directory)
        temporary_directory.remove_empty_directories()
        return supports_links

    @contextmanager
    def create_run(self, model_id: str) -> Iterator[RunDirectory]:
        """Yield a new run directory. After a transient failure it is retained, so that the next run can resume."""
        for abandoned_run in self._list_abandoned_runs():
            has_same_model = model_id.startswith(abandoned_run.model_prefix)
            if not has_same_model and not (abandoned_run.path / "manifest.json").stat():
                abandoned_run.delete()  # none of its parts is reusable, and the new run may require the disk space
        run = RunDirectory.create(self.path, model_id)
        try:
            yield run
        except (ConfigError, DataError, CheckError, OSError) as error:
            if not isinstance(error, OSError) or is_disk_full(error):
                self._discard_run(run)
            raise

    def publish_run(self, run: RunDirectory, command: str, keep_runs: int) -> None:
        """Commit `run` to state.json, then delete the runs that the last `keep_runs` publishes do not reference."""
        new_state = self.state.publish_run(run.id, command, keep_runs)
        # These runs are listed before the commit. They started from an older state, so they cannot publish after it.
        obsolete_runs = [RunDirectory(self.path, run_id) for run_id in self.state.runs - new_state.runs]
        obsolete_runs += [other_run for other_run in self._list_unpublished_runs() if other_run.id != run.id]
        if not self._commit_state(new_state) and run.id not in read_state(self.path).runs:
            self._discard_run(run)
            raise self._build_conflict_error()
        with suppress_cleanup_errors():
            rejected_run = RejectedRunDirectory(self.path, "")
            if rejected_run.path.list_names() and may_replace_rejected(rejected_run, command):
                obsolete_runs.append(rejected_run)
        self.clean_up(obsolete_runs)

    def clean_up(self, obsolete_runs: list[RunDirectory] | None = None) -> None:
        """Sync the state and update the links, then delete `obsolete_runs`, by default the abandoned runs."""
        if obsolete_runs is None:
            obsolete_runs = self._list_abandoned_runs()
        with suppress_cleanup_errors():
            self.path.sync()
            supports_links = self.recover_from_interruption()
            if not supports_links and not self.path.is_remote:
                log.warning(
                    "%s does not support the symbolic links current and fitted. Read their run ids from state.json.",
                    self.path,
                )
            for run in obsolete_runs:
                run.delete()

    def roll_back(self) -> None:
        """Restore the state of the previous publish, if its runs are complete."""
        new_state = self.state.roll_back()
        for run_id in filter(None, (new_state.current, new_state.fitted)):
            run_path = RunDirectory(self.path, run_id).path
            if read_intact_manifest(run_path) is None:
                raise DataError(
                    f"Cannot roll back to {run_path}: manifest.json or a file that it lists is missing or corrupt. "
                    "state.json was not modified."
                )
        if not self._commit_state(new_state) and read_state(self.path) != new_state:
            raise self._build_conflict_error()
        self.clean_up([])

    def _commit_state(self, state: State) -> bool:
        """Replace state.json with `state` if no other run has modified it, and return whether it was replaced.

        False may also mean that the first attempt succeeded, its response was lost, and the store rejected the retry.
        """
        self._has_pending_write = self.path.is_remote
        state_path = self.path / "state.json"
        try:
            is_committed = state_path.compare_and_swap(state.encode(), self._state_file_info, self.path / "tmp")
        except RetryError:
            is_committed = read_state(self.path) == state
            if not is_committed:
                raise
        self._has_pending_write = False
        if is_committed:
            self.state = state
        return is_committed

    def _build_conflict_error(self) -> RetryError:
        return RetryError(f"Another run published to {self.path} first. Try again.")

    def _list_unpublished_runs(self) -> list[RunDirectory]:
        """Return the runs that are neither published nor in progress. An object store has no lock, so age is used."""
        run_ids = set(filter(RUN_ID.fullmatch, (self.path / "runs").list_names())) - self.state.runs
        runs = [RunDirectory(self.path, run_id) for run_id in sorted(run_ids)]
        return [run for run in runs if not self.path.is_remote or run.age_seconds > _IN_PROGRESS_SECONDS]

    def _list_abandoned_runs(self) -> list[RunDirectory]:
        """Return the runs that are safe to delete without a commit.

        On an object store the result is empty: an unpublished run of any age can commit until state.json is replaced.
        """
        return [] if self.path.is_remote else self._list_unpublished_runs()

    def _discard_run(self, run: RunDirectory) -> None:
        """Delete `run`, unless it is published or a pending write may still publish it."""
        if self._has_pending_write:
            return
        with suppress(OSError, StageError):  # the next run deletes the remaining files
            if run.id not in read_state(self.path).runs:
                run.delete()
                run.temporary_directory.remove_empty_directories()


def may_replace_rejected(rejected_run: RejectedRunDirectory, command: str) -> bool:
    """Return whether `command` may delete `rejected_run`. A transform retains a rejected fit for inspection."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return command != "transform" or read_manifest(rejected_run.path).command == command
    return True


@contextmanager
def suppress_cleanup_errors() -> Iterator[None]:
    """Log an error of the block as a warning. The run is already published, so it must not be reported as failed."""
    try:
        yield
    except (OSError, StageError) as error:
        log.warning("The run is published, but cleanup failed: %s. The next run will retry the cleanup.", error)
