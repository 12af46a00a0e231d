"""The entry point, which runs a command and converts its outcome to an exit code.

Numerical libraries are imported only after the arguments and the config have been validated.
"""

import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from lda_stage.cli import process, terminal
from lda_stage.cli.arguments import build_parser
from lda_stage.cli.terminal import log
from lda_stage.config import load_config
from lda_stage.errors import RetryError, StageError
from lda_stage.filesystem.error_translation import translate_environment_error
from lda_stage.redaction import find_secrets, redact_text


def main(arguments: Sequence[str] | None = None, owns_process: bool = False) -> int:
    """Run the command in `arguments` and return its exit code. `owns_process` permits process-wide settings."""
    arguments = sys.argv[1:] if arguments is None else arguments
    secrets = list(find_secrets(list(arguments)))

    def redact_message(message: str) -> str:
        return redact_text(message, secrets)

    def report_failure(exit_code: int, message: str) -> int:
        log.error("%s", message)
        if "--json" in arguments:
            terminal.print_json_result({"status": "failed", "exit": exit_code, "error": redact_message(message)})
        return exit_code

    def report_interruption(signal_number: int) -> int:
        effect = "It may have taken effect" if signal_handler.is_committing else "Nothing was published"
        exit_code = RetryError.exit_code if signal_number == signal.SIGTERM else 128 + signal.SIGINT
        return report_failure(exit_code, f"Stopped. {effect}; the same command resumes.")

    def force_exit(signal_number: int) -> NoReturn:
        process.exit_process(report_interruption(signal_number), skip_exit_handlers=True)

    signal_handler = process.SignalHandler(force_exit)
    with terminal.log_to_stderr(redact_message):
        try:
            if owns_process:
                process.set_signal_handlers(signal_handler.handle_signal)
            args = build_parser().parse_args(arguments)
            config = None
            if "config" in args:
                config = load_config(args.config, args.set, is_fitting=args.command != "transform")
                secrets.extend(config.secrets)
            if owns_process:
                process.warn_of_address_space_limit()
                process.configure_process(config)

            from lda_stage.cli import commands

            commands.execute_command(args, config, signal_handler.begin_commit)
        except StageError as error:
            return report_failure(error.exit_code, str(error))
        except KeyboardInterrupt as interrupt:
            return report_interruption(interrupt.args[0] if interrupt.args else signal.SIGINT)
        except Exception as error:
            if translated_error := translate_environment_error(error):  # raised by an import, before the command began
                return report_failure(translated_error.exit_code, str(translated_error))
            with suppress(OSError):
                print(redact_message(traceback.format_exc()), file=sys.stderr, end="")
            message = f"This is a bug in lda-stage ({type(error).__name__}). Please report it with the traceback."
            return report_failure(1, message)
    return 0


def run_console_script() -> NoReturn:
    """Run the `lda-stage` program and exit the process."""
    process.configure_streams()
    process.exit_process(main(owns_process=True))
