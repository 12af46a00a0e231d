"""The expected failures, each with its exit code, and helpers that format their messages."""

import errno
import sys
from collections.abc import Iterable

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StageError(Exception):
    """The command failed for the reason in the message. Previously published runs are unchanged."""

    exit_code = 1


class ConfigError(StageError, ValueError):
    """The command line or the config is invalid."""

    exit_code = 2


class DataError(StageError, ValueError):
    """The data is missing, unreadable, or cannot be fitted."""

    exit_code = 3


class CheckError(StageError):
    """A check under `checks` failed."""

    exit_code = 4


class RetryError(StageError):
    """The failure is transient, so the same command may succeed later."""

    exit_code = 5


def format_names(names: Iterable[object], max_names: int = 8) -> str:
    """Return the first `max_names` of `names`, quoted and comma-separated, and the number of omitted names."""
    all_names = list(names)
    formatted_names = ", ".join(repr(name) for name in all_names[:max_names])
    return (
        formatted_names if len(all_names) <= max_names else f"{formatted_names} and {len(all_names) - max_names:,} more"
    )


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or lists them if none is close."""
    import difflib

    original_names = {valid_name.casefold(): valid_name for valid_name in valid_names}
    folded_name = name[:200].casefold()
    matches = difflib.get_close_matches(folded_name, original_names)
    if not matches:
        return f"Choose from {format_names(original_names.values(), 12)}."
    matches.sort(key=lambda match: sorted(match) != sorted(folded_name))  # anagrams first: `lable` suggests `label`
    return f"Did you mean {original_names[matches[0]]!r}?"


def is_valid_unicode(text: str) -> bool:
    """Return False if `text` has surrogates, which represent undecodable bytes of a path, argument or variable."""
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def describe_encoding_remedy() -> str:
    """Return the remedy for a path, argument or environment variable that cannot be decoded or encoded."""
    encoding = sys.getfilesystemencoding()
    if encoding == "utf-8":
        return "Paths, arguments and environment variables must be UTF-8: rename or retype it."
    return f"The locale's encoding is {encoding}, expected UTF-8. Set PYTHONUTF8=1."


def format_size(n_bytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if n_bytes < 1024:
            return f"{n_bytes:.1f} {unit}" if unit == "GiB" else f"{n_bytes:.0f} {unit}"
        n_bytes /= 1024
    return f"{n_bytes:,.1f} TiB"
