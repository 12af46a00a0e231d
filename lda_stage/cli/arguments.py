"""The commands, options and help text of the command line."""

import argparse
import sys
from typing import NoReturn

from lda_stage.errors import ConfigError
from lda_stage.version import VERSION

_EXIT_CODE_HELP = """exit codes:
  0  published, or up to date
  1  a bug in lda-stage
  2  invalid command line or config
  3  the data is missing or unreadable, or cannot be fitted
  4  a check under `checks` failed
  5  transient failure, so retry: output locked, object store unreachable, disk full"""
_RUN_PATH_HELP = "a run directory, OUTPUT/current, OUTPUT/fitted, or OUTPUT"


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that raises ConfigError instead of exiting, so that its errors are redacted and reported like others."""

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise ConfigError(f"{self.prog}: {message}.")


def build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="lda-stage",
        description="Fisher's linear discriminant analysis as an out-of-core batch stage.",
        epilog=_EXIT_CODE_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lda-stage {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, **positional_help: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for argument_name, help_text in positional_help.items():
            subparser.add_argument(argument_name, metavar=argument_name.upper(), help=help_text)
        return subparser

    def add_config_command(name: str, summary: str, uses_cache: bool = True) -> argparse.ArgumentParser:
        subparser = add_command(name, summary, config="a YAML config file")
        subparser.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key; repeatable"
        )
        subparser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
        if uses_cache:
            subparser.add_argument("--force", action="store_true", help="ignore all cached results")
        return subparser

    add_config_command("run", "fit a model, then transform the input")
    add_config_command("fit", "fit and publish a model only")

    transform = add_config_command("transform", "apply a saved model")
    transform.add_argument("--model", metavar="PATH", help=f"{_RUN_PATH_HELP}; default: fitted in output.path")

    tune = add_config_command("tune", "cross-validate the number of components, the shrinkage and the basis")
    tune.add_argument("--folds", metavar="N", help="the number of folds; default: 5")
    tune.add_argument("--leave-out", metavar="COLUMN", help="use one fold for each value of COLUMN, instead of --folds")
    tune.add_argument("--shrinkage", metavar="LIST", help="such as 0,0.1,auto; default: a built-in grid")
    tune.add_argument("--components", metavar="LIST", help="such as 1,2,8, or all; default: a built-in grid")
    tune.add_argument("--basis", metavar="LIST", help="such as linear,spline,rbf; default: fit.basis")
    tune.add_argument("--metric", default="auto", metavar="NAME", help="such as roc_auc or log_loss; default: auto")
    tune.add_argument("-o", "--output", metavar="FILE", help="also write the result as an HTML page")

    add_config_command("plan", "print the input, memory estimate and output of a run", uses_cache=False)

    init = add_command("init", "print a starter config for a table", input="a file, directory, glob or URL")
    init.add_argument("--catalog", metavar="NAME", help="an Iceberg catalog, in which INPUT is namespace.name")
    init.add_argument("--label", required=True, metavar="NAME", help="the column of class labels")

    show = add_command("show", "print a model's summary and tables", path=_RUN_PATH_HELP)
    show.add_argument("--json", action="store_true", help="print the metrics as one line of JSON")

    report = add_command("report", "write a self-contained HTML report", path=_RUN_PATH_HELP)
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: report.html")

    export = add_command(
        "export", "copy a run's data into a table at a fixed path", path=_RUN_PATH_HELP, dest="the table's directory"
    )
    export.add_argument("--replace", action="store_true", help="replace the table's entire content by the run's data")
    export.add_argument(
        "--format", choices=["parquet", "delta"], type=str.lower, help="default: the format of DEST, or else parquet"
    )

    sql = add_command("sql", "print a SELECT that adds a model's scores to a table", path=_RUN_PATH_HELP)
    sql.add_argument("--table", required=True, metavar="NAME", help="a table or a view, such as events or lake.events")
    sql.add_argument(
        "--dialect", default="duckdb", help="duckdb (default), spark, postgres, bigquery, snowflake, trino"
    )
    sql.add_argument("--prefix", metavar="TEXT", help="of the score columns; default: the run's output.prefix, or ld")
    sql.add_argument("--predict", action="store_true", help="also add the columns prediction and probability")

    onnx = add_command("onnx", "write a model as an ONNX graph", path=_RUN_PATH_HELP)
    onnx.add_argument("-o", "--output", default="model.onnx", metavar="FILE", help="default: model.onnx")

    add_command("rollback", "undo the last publish", output="a config's output.path")
    add_command("schema", "print the config's JSON schema, for editors")
    return parser
