"""Thrift encoding of Parquet headers and footers, for the few fields that pyarrow does not expose.

A struct is a dict that maps a field id in `parquet.thrift` to the wire type and the value of the field.
"""

from typing import Any

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

Struct = dict[int, tuple[int, Any]]

I32 = TType.I32
STRUCT = TType.STRUCT
_SCALAR_TYPE_NAMES = {TType.BOOL: "Bool", TType.BYTE: "Byte", TType.I16: "I16", I32: "I32", TType.I64: "I64"}
_SCALAR_TYPE_NAMES |= {TType.DOUBLE: "Double", TType.STRING: "Binary"}


def get_field(struct: Struct, *field_ids: int) -> Any:
    """Return the value at the nested path `field_ids` in `struct`, or None if it is absent."""
    value: Any = struct
    for field_id in field_ids:
        if not isinstance(value, dict) or field_id not in value:
            return None
        value = value[field_id][1]
    return value


def read_struct(data: bytes, last_field_id: int | None = None) -> tuple[Struct, int]:
    """Return the struct at the start of `data`, up to `last_field_id` if given, and the number of bytes consumed."""
    buffer = TMemoryBuffer(data)
    try:
        return _read_value(TCompactProtocol(buffer), STRUCT, last_field_id), buffer.cstringio_buf.tell()
    except TException, EOFError, KeyError, AssertionError, RecursionError:
        raise ValueError("one of its Thrift headers is corrupt") from None


def _read_value(protocol: Any, wire_type: int, last_field_id: int | None = None) -> Any:
    if wire_type == TType.LIST:
        element_type, size = protocol.readListBegin()
        items = [_read_value(protocol, element_type) for _ in range(size)]
        protocol.readListEnd()
        return element_type, items
    if wire_type != STRUCT:
        return getattr(protocol, f"read{_SCALAR_TYPE_NAMES[wire_type]}")()
    fields: Struct = {}
    protocol.readStructBegin()
    while last_field_id not in fields:
        _, field_type, field_id = protocol.readFieldBegin()
        if field_type == TType.STOP:
            break
        fields[field_id] = field_type, _read_value(protocol, field_type)
        protocol.readFieldEnd()
    protocol.readStructEnd()
    return fields


def encode_fields(struct: Struct) -> bytes:
    """Return the encoding of `struct` without its stop byte, so that more fields can be appended."""
    buffer = TMemoryBuffer()
    _write_value(TCompactProtocol(buffer), STRUCT, struct)
    return buffer.getvalue()[:-1]


def _write_value(protocol: Any, wire_type: int, value: Any) -> None:
    if wire_type == TType.LIST:
        protocol.writeListBegin(value[0], len(value[1]))
        for item in value[1]:
            _write_value(protocol, value[0], item)
        protocol.writeListEnd()
    elif wire_type == STRUCT:
        protocol.writeStructBegin("")
        for field_id, (field_type, item) in sorted(value.items()):
            protocol.writeFieldBegin("", field_type, field_id)
            _write_value(protocol, field_type, item)
            protocol.writeFieldEnd()
        protocol.writeFieldStop()
        protocol.writeStructEnd()
    else:
        getattr(protocol, f"write{_SCALAR_TYPE_NAMES[wire_type]}")(value)
