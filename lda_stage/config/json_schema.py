"""The config's JSON schema, which editors use for completion and validation."""

from typing import Any

import msgspec

from lda_stage.config.schema import Config

_VARIABLE_SCHEMA = {"type": "string", "pattern": r"\$\{"}
_NULL_SCHEMA = {"type": "null"}


def build_json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(Config)
    for section in schema["$defs"].values():
        section["additionalProperties"] = False
        for name, key_schema in section["properties"].items():
            section["properties"][name] = {"anyOf": _list_alternatives(key_schema, name in section["required"])}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _list_alternatives(key_schema: dict[str, Any], is_required: bool) -> list[dict[str, Any]]:
    """Return the schemas that the loader accepts for a key: its type, one element of a list, a variable, and null."""
    type_schema = {keyword: value for keyword, value in key_schema.items() if keyword != "default"}
    alternatives = list(key_schema.get("anyOf", [type_schema]))
    alternatives += [alternative["items"] for alternative in alternatives if "items" in alternative]
    alternatives.append(_VARIABLE_SCHEMA)
    if not is_required and _NULL_SCHEMA not in alternatives:
        alternatives.append(_NULL_SCHEMA)
    return alternatives
