"""Resolving a PATH argument to the directory of a run or of a saved model."""

from lda_stage.errors import ConfigError, DataError
from lda_stage.filesystem import StoragePath
from lda_stage.output.runs import RunDirectory
from lda_stage.output.state import read_state


def find_run(path: StoragePath, model_id: str | None = None, link: str | None = None) -> StoragePath:
    """Return the directory that contains the model of `path`.

    If `path` is an output directory, `link` selects current or fitted, and `model_id` selects among its retained runs.
    The symbolic links may be older than state.json, so they are resolved through that file.
    """
    if link and (path / "state.json").stat():
        path /= link
    if path.name in ("current", "fitted"):
        state = read_state(path.parent)
        if state.history:
            if run_id := getattr(state, path.name):
                return RunDirectory(path.parent, run_id).path
            commands = "run or transform" if path.name == "current" else "run or fit"
            raise ConfigError(f"{path.parent} has no {path.name} yet. Create it with the command {commands}.")
    if (path / "model.json").stat():
        return path

    state = read_state(path)
    latest_runs = [RunDirectory(path, run_id) for run_id in (state.current, state.fitted) if run_id]
    if not latest_runs:
        raise DataError(f"There is no model at {path}. Specify a run directory, or an output with a published run.")
    if model_id is not None:
        retained_runs = [*latest_runs, *(RunDirectory(path, run_id) for run_id in sorted(state.runs))]
        return next((run for run in retained_runs if model_id.startswith(run.model_prefix)), latest_runs[0]).path
    if latest_runs[0].model_prefix != latest_runs[-1].model_prefix:
        raise ConfigError(
            f"{path} has two models. Specify {path}/current (the model of its data) or {path}/fitted (the newest)."
        )
    return latest_runs[0].path
