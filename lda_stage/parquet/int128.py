"""128-bit integers, which polars declares in the Arrow schema of a footer, and for which pyarrow rejects the file.

That schema is a base64 flatbuffer. Declaring the columns as 64-bit preserves the Arrow types of all other columns.
"""

import base64
import re
import struct

# The key, then its value in Thrift's compact protocol: a field header, a varint length and the bytes.
_ARROW_SCHEMA = re.compile(rb"ARROW:schema\x18[\x80-\xff]*[\x00-\x7f]([A-Za-z0-9+/]+=*)")
_IPC_PREFIX_BYTES = 8  # The prefix has the continuation marker and the message length.
# Field indices in Arrow's Message.fbs and Schema.fbs.
_MESSAGE_HEADER = 2
_SCHEMA_FIELDS = 1
_FIELD_NAME = 0
_FIELD_TYPE_TAG = 2
_FIELD_TYPE = 3
_FIELD_CHILDREN = 5
_INT_BIT_WIDTH = 0
_INT_TYPE_TAG = 2


def mask_int128(footer: bytes) -> tuple[bytes, set[str]]:
    """Return `footer` with 128-bit integers declared as 64-bit, and the names of the columns that contain them."""
    if not (match := _ARROW_SCHEMA.search(footer)):
        return footer, set()
    message = bytearray(base64.b64decode(match[1]))
    schema = _dereference_offset(
        message, _find_field(message, _dereference_offset(message, _IPC_PREFIX_BYTES), _MESSAGE_HEADER)
    )
    column_names = set()
    for column in _read_tables(message, _find_field(message, schema, _SCHEMA_FIELDS)):
        fields = [column]
        for field in fields:
            fields += _read_tables(message, _find_field(message, field, _FIELD_CHILDREN))
            if message[_find_field(message, field, _FIELD_TYPE_TAG)] != _INT_TYPE_TAG:
                continue
            int_type = _dereference_offset(message, _find_field(message, field, _FIELD_TYPE))
            bit_width_offset = _find_field(message, int_type, _INT_BIT_WIDTH)
            if message[bit_width_offset] == 128:
                message[bit_width_offset] = 64
                column_names.add(_read_string(message, _find_field(message, column, _FIELD_NAME)))
    return footer[: match.start(1)] + base64.b64encode(message) + footer[match.end(1) :], column_names


def _read_int32(message: bytearray, offset: int) -> int:
    return struct.unpack_from("<i", message, offset)[0]


def _dereference_offset(message: bytearray, offset: int) -> int:
    return offset + _read_int32(message, offset)


def _find_field(message: bytearray, table: int, field_index: int) -> int:
    """Return the offset of a field of the flatbuffer table at offset `table`, or 0 if the field is absent."""
    vtable = table - _read_int32(message, table)
    (vtable_size,) = struct.unpack_from("<H", message, vtable)
    vtable_offset = 4 + 2 * field_index
    field_offset = struct.unpack_from("<H", message, vtable + vtable_offset)[0] if vtable_offset < vtable_size else 0
    return table + field_offset if field_offset else 0


def _read_tables(message: bytearray, offset: int) -> list[int]:
    """Return the offset of each table in the vector that `offset` refers to."""
    if not offset:
        return []
    vector = _dereference_offset(message, offset)
    return [_dereference_offset(message, vector + 4 + 4 * index) for index in range(_read_int32(message, vector))]


def _read_string(message: bytearray, offset: int) -> str:
    start = _dereference_offset(message, offset) + 4
    return message[start : start + _read_int32(message, start - 4)].decode()
