"""state.json, which names the published runs and their history. Replacing it is the only commit point of a run."""

from copy import replace

import msgspec
from msgspec import Struct, field

from lda_stage.errors import ConfigError, DataError
from lda_stage.filesystem import StoragePath
from lda_stage.output.runs import RUN_ID
from lda_stage.version import FORMAT_VERSION


class PublishRecord(Struct, frozen=True):
    """One publish. `current` and `fitted` are the run ids of the state after it."""

    run: str
    command: str = field(name="verb")
    current: str | None
    fitted: str | None
    is_rolled_back: bool = field(default=False, name="undone")


class State(Struct, frozen=True):
    format_version: int
    current: str | None
    fitted: str | None
    history: tuple[PublishRecord, ...]  # oldest first

    @property
    def runs(self) -> set[str]:
        """The ids of all runs that this state references, which must not be deleted."""
        run_ids = [run_id for record in self.history for run_id in (record.run, record.current, record.fitted)]
        return {run_id for run_id in (*run_ids, self.current, self.fitted) if run_id}

    def publish_run(self, run_id: str, command: str, keep_runs: int) -> State:
        """Return the state after `command` publishes `run_id`, with the history truncated to `keep_runs`."""
        current_run_id = self.current if command == "fit" else run_id
        fitted_run_id = self.fitted if command == "transform" else run_id
        history = (*self.history, PublishRecord(run_id, command, current_run_id, fitted_run_id))
        # A rolled-back publish is retained for its readers as long as any other, but does not evict a rollback target.
        active_records = [record for record in history if not record.is_rolled_back]
        retained_records = {*history[-keep_runs:], *active_records[-keep_runs:]}
        return State(
            FORMAT_VERSION,
            current_run_id,
            fitted_run_id,
            tuple(record for record in history if record in retained_records),
        )

    def roll_back(self) -> State:
        """Return the state before the last publish that is not rolled back."""
        active_records = [record for record in self.history if not record.is_rolled_back]
        if len(active_records) < 2:
            raise ConfigError(
                "There is no earlier publish to roll back to. output.keep_runs sets the number of retained runs."
            )
        previous_record, last_record = active_records[-2:]
        history = tuple(
            replace(record, is_rolled_back=True) if record is last_record else record for record in self.history
        )
        return State(FORMAT_VERSION, previous_record.current, previous_record.fitted, history)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


EMPTY_STATE = State(FORMAT_VERSION, None, None, ())


def read_state(output_directory: StoragePath) -> State:
    """Return the state of `output_directory`, or EMPTY_STATE if it has no state.json."""
    path = output_directory / "state.json"
    try:
        document = msgspec.json.decode(path.read(), type=dict)
        require_known_format(document, path)
        state = msgspec.convert(document, State)
        for run_id in sorted(state.runs):
            if not RUN_ID.fullmatch(run_id):
                raise msgspec.DecodeError(f"{run_id[:100]!r} is not a run id")
    except FileNotFoundError, NotADirectoryError:
        return EMPTY_STATE
    except msgspec.DecodeError as error:
        raise DataError(f"{path} is corrupt: {error}. Restore it, or publish to another output.path.") from None
    return state


def require_known_format(document: dict[str, object], path: StoragePath) -> None:
    """Raise DataError if `document`, read from `path`, has a later format_version than this release supports."""
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format {version}, but this release reads formats up to {FORMAT_VERSION}. Upgrade lda-stage."
        )
