"""Conversion of a config value to its field's type. Scalars are strings, so `no` and `010` can be column names."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import Field
from typing import Any

import msgspec

from lda_stage.config.schema import redact_config
from lda_stage.errors import ConfigError
from lda_stage.redaction import SECRET_OPTION, find_secrets, redact_text

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_PRIOR_SUM_TOLERANCE = 0.02  # accepts three priors of 0.33; the solver normalizes them


def parse_value(field: Field[Any], value: Any, display_name: str) -> Any:
    """Return the first interpretation of `value` that is valid for `field`. Errors name the key as `display_name`."""
    for candidate in _iterate_interpretations(value):
        try:
            converted_value = msgspec.convert(candidate, field.type)
        except msgspec.ValidationError:
            continue
        is_prior_mapping = field.name == "priors" and not isinstance(converted_value, str)
        if not is_prior_mapping or abs(sum(converted_value.values()) - 1) < _PRIOR_SUM_TOLERANCE:
            return converted_value
    message = f"{display_name} must be {_describe_type(field.type)}"
    if field.repr:  # a field that is excluded from repr contains secrets
        message += f"; found {redact_text(repr(redact_config(value)), find_secrets(value)):.80}"
    raise ConfigError(f"{message}.")


def _describe_type(field_type: Any) -> str:
    schema = msgspec.json.schema(field_type)
    descriptions = (
        alternative.get("description") or " or ".join(alternative.get("enum", ()))
        for alternative in schema.get("anyOf", [schema])
    )
    return ", or ".join(filter(None, descriptions))


def _iterate_interpretations(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield _infer_option_types(value)
        yield {name: _parse_number(child) for name, child in value.items()}
        yield {name: str(child) if isinstance(child, int | float) else child for name, child in value.items()}
    elif isinstance(value, list):
        yield [child if child is None or isinstance(child, list | dict) else str(child) for child in value]
    else:
        keyword = str(value).strip().lower()
        yield from (str(value), [str(value)], keyword, _BOOLEANS.get(keyword, keyword), _parse_number(value))


def _parse_number(value: Any) -> Any:
    """Return `value` as an int if it is integral, as a float if it is another number, and otherwise unchanged."""
    with suppress(ValueError):
        return int(str(value))
    with suppress(ValueError):
        number = float(str(value))
        return int(number) if number.is_integer() else number
    return value


def _infer_option_types(value: Any, option_name: str = "") -> Any:
    """Convert the booleans and numbers among fsspec options, which have no schema. Secrets and names remain strings."""
    if isinstance(value, dict):
        return {name: _infer_option_types(child, name) for name, child in value.items()}
    is_string_option = SECRET_OPTION.search(option_name) or option_name.endswith(("name", "profile", "_id"))
    if not isinstance(value, str) or is_string_option:
        return value
    if value.lower() in ("true", "false"):
        return _BOOLEANS[value.lower()]
    return _parse_number(value) if re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", value) else value
