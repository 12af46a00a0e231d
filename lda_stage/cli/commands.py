"""One function for each command. Results are written to stdout, and all other messages to the log."""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from lda_stage import api
from lda_stage.cli import terminal
from lda_stage.cli.terminal import log
from lda_stage.config import Config
from lda_stage.config.json_schema import build_json_schema
from lda_stage.errors import ConfigError, format_count
from lda_stage.filesystem import StoragePath, parse_path
from lda_stage.filesystem.error_translation import translate_errors
from lda_stage.output.directory import lock_output, require_path_outside_outputs
from lda_stage.output.lookup import find_run
from lda_stage.output.manifest import Manifest
from lda_stage.output.model_files import load
from lda_stage.output.state import read_state
from lda_stage.steps.callbacks import RunCallbacks
from lda_stage.steps.paths import get_output_path

if TYPE_CHECKING:
    from lda_stage.report.artifacts import RunArtifacts

_MAX_QUERY_BYTES = 1_000_000  # the default limit of Trino; BigQuery accepts 1,024,000


def execute_command(args: Namespace, config: Config | None, before_commit: Callable[[], None]) -> None:
    """Execute `args.command`. `config` is None for the commands that take no config file."""
    callbacks = RunCallbacks(terminal.show_progress, before_commit)
    if config is not None:
        _COMMANDS_WITH_CONFIG[args.command](args, config, callbacks)
        return
    destination = vars(args).get("dest") or vars(args).get("output") or "stdout"
    with translate_errors(destination):
        _COMMANDS_WITHOUT_CONFIG[args.command](args, callbacks)


def _execute_run(args: Namespace, config: Config, callbacks: RunCallbacks) -> None:
    result = api.run(config, force=args.force, observer=callbacks)
    _report_result(result, args.json, callbacks)


def _execute_fit(args: Namespace, config: Config, callbacks: RunCallbacks) -> None:
    result = api.fit(config, force=args.force, observer=callbacks)
    _report_result(result, args.json, callbacks)


def _execute_transform(args: Namespace, config: Config, callbacks: RunCallbacks) -> None:
    result = api.transform(config, model=args.model, force=args.force, observer=callbacks)
    _report_result(result, args.json, callbacks)


def _execute_tune(args: Namespace, config: Config, callbacks: RunCallbacks) -> None:
    page_path = parse_path(args.output, config.output.storage_options) if args.output else None
    if page_path:
        with translate_errors(page_path, config.secrets):
            require_path_outside_outputs(page_path, get_output_path(config))
    tuning_result = api.tune(
        config,
        folds=args.folds,
        leave_out=args.leave_out,
        shrinkage=args.shrinkage,
        components=args.components,
        basis=args.basis,
        metric=args.metric,
        force=args.force,
        observer=RunCallbacks(callbacks.progress),  # tuning commits nothing, so it can always be interrupted
    )
    if not args.json:  # printed before the page is written, so that a failed write does not lose the result
        _print_output(str(tuning_result))
    if page_path:
        with translate_errors(page_path, config.secrets):
            _write_page(tuning_result.html(), page_path)
    if args.json:
        _print_output(json.dumps(tuning_result.to_json()))


def _execute_plan(args: Namespace, config: Config, _: RunCallbacks) -> None:
    plan = api.plan(config)
    _print_output(json.dumps(asdict(plan)) if args.json else str(plan))


def _execute_init(args: Namespace, _: RunCallbacks) -> None:
    _print_output(api.init(args.input, args.label, args.catalog).rstrip())


def _execute_show(args: Namespace, _: RunCallbacks) -> None:
    from lda_stage.report.metrics import build_json_summary
    from lda_stage.report.text import render_text

    artifacts = _load_artifacts(args.path)
    _print_output(json.dumps(build_json_summary(artifacts)) if args.json else render_text(artifacts))


def _execute_report(args: Namespace, _: RunCallbacks) -> None:
    from lda_stage.report.page import render_page

    page = render_page(_load_artifacts(args.path))
    page_path = parse_path(args.output)
    require_path_outside_outputs(page_path)
    _write_page(page, page_path)


def _execute_export(args: Namespace, callbacks: RunCallbacks) -> None:
    from lda_stage.export import export_run

    table_path = parse_path(args.dest)
    run_path = find_run(parse_path(args.path), link="current")
    change = export_run(run_path, table_path, args.replace, args.format, callbacks.before_commit)
    log.info(
        "Exported %s to %s: %s copied, %s kept.",
        format_count(change.n_partitions, "partition"),
        table_path,
        format_count(len(change.added_parts), "file"),
        format_count(change.n_other_partitions, "other partition"),
    )


def _execute_sql(args: Namespace, _: RunCallbacks) -> None:
    from lda_stage.sql import build_query

    artifacts = _load_artifacts(args.path)
    metrics = artifacts.metrics
    default_prefix = metrics.config["output"]["prefix"] if isinstance(metrics, Manifest) else "ld"
    query = build_query(artifacts.model, args.table, args.dialect, args.prefix or default_prefix, args.predict)
    _print_output(query)
    byte_count = len(query.encode())
    if byte_count >= _MAX_QUERY_BYTES:
        log.warning(
            "The query has %s bytes. A database may reject it, or require minutes and gigabytes to plan it. Lower "
            "fit.components or input.max_categories, or score the rows with `lda-stage transform`.",
            f"{byte_count:,}",
        )


def _execute_onnx(args: Namespace, _: RunCallbacks) -> None:
    from lda_stage.onnx import build_onnx_model

    file_path = parse_path(args.output)
    require_path_outside_outputs(file_path)
    if not file_path.is_remote and Path(file_path.location).exists() and not Path(file_path.location).is_file():
        raise ConfigError(
            f"--output is {file_path}, which is not a regular file. Specify a file path, such as model.onnx."
        )
    onnx_model = build_onnx_model(load(args.path))
    file_path.resolve().write(onnx_model.SerializeToString())  # atomically, because a service may be reading it
    log.info("Wrote %s.", file_path)


def _execute_rollback(args: Namespace, callbacks: RunCallbacks) -> None:
    output_path = parse_path(args.output)
    if not read_state(output_path).history:
        raise ConfigError(f"{output_path} has no state.json. Pass the output.path of a config as OUTPUT.")
    with lock_output(output_path) as output:
        callbacks.before_commit()
        output.roll_back()
        log.info("Rolled back: current is %s, and fitted is %s.", output.state.current, output.state.fitted)


def _execute_schema(args: Namespace, _: RunCallbacks) -> None:
    _print_output(json.dumps(build_json_schema(), indent=1))


_COMMANDS_WITH_CONFIG: dict[str, Callable[[Namespace, Config, RunCallbacks], None]] = {
    "run": _execute_run,
    "fit": _execute_fit,
    "transform": _execute_transform,
    "tune": _execute_tune,
    "plan": _execute_plan,
}
_COMMANDS_WITHOUT_CONFIG: dict[str, Callable[[Namespace, RunCallbacks], None]] = {
    "init": _execute_init,
    "show": _execute_show,
    "report": _execute_report,
    "export": _execute_export,
    "sql": _execute_sql,
    "onnx": _execute_onnx,
    "rollback": _execute_rollback,
    "schema": _execute_schema,
}


def _load_artifacts(path: str) -> RunArtifacts:
    from lda_stage.report.artifacts import read_artifacts

    return read_artifacts(find_run(parse_path(path)))


def _write_page(page: str, path: StoragePath) -> None:
    if path.is_remote:
        path.write(page.encode())
    else:  # without an atomic rename, because `path` may be a symlink, a pipe or /dev/stdout
        Path(path.location).parent.mkdir(parents=True, exist_ok=True)
        Path(path.location).write_bytes(page.encode())
    log.info("Wrote %s.", path)


def _report_result(result: api.Result, as_json: bool, callbacks: RunCallbacks) -> None:
    callbacks.before_commit()  # an up-to-date run commits nothing, but its result must not be interrupted either
    row_counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in result.rows.items() if count)
    split_names = {"fitted": "fitted" if result.model == "new" else "labelled", "held_out": "held out"}
    sentences = [f"Rows: {row_counts}."]
    for name, title in (("accuracy", "Accuracy"), ("roc_auc", "ROC AUC")):
        values = {split_names[split]: metrics.get(name) for split, metrics in result.metrics.items() if metrics}
        if descriptions := [f"{value:.4f} {split_name}" for split_name, value in values.items() if value is not None]:
            sentences.append(f"{title}: {', '.join(descriptions)}.")
    log.info("%s", " ".join(sentences))
    log.info("%s: %s", "Published" if result.status == "published" else "Up to date", result.path)
    if as_json:
        terminal.print_json_result(asdict(result))


def _print_output(text: str) -> None:
    with translate_errors("stdout"), suppress(BrokenPipeError):  # a reader such as `head` may close the pipe early
        print(text, flush=True)
