"""These tests fail if a pyarrow release changes the undocumented behaviour in `pyarrow_compat`."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

from lda_stage.parquet.pyarrow_compat import abort_writer, format_parquet_schema, open_file_reader

TABLE = pa.table({"id": range(10), "point": [{"x": 1.0, "name": "a"}] * 10})


def write_to_buffer(table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return pa.BufferReader(sink.getvalue())


def test_reader_selects_leaves_by_index_and_changes_batch_size_while_streaming():
    reader = open_file_reader(write_to_buffer(TABLE), read_dictionary=[2])
    assert reader.column_paths == [["id"], ["point", "x"], ["point", "name"]]
    assert reader.num_row_groups == reader.metadata.num_row_groups == 1
    assert reader.schema_arrow.names == TABLE.column_names
    assert reader.read_all([0]) == TABLE.select(["id"])
    batches = reader.iter_batches(2, [0], [2], False)
    first_batch = next(batches)
    reader.set_batch_size(5)
    assert first_batch.schema.types == [pa.struct({"name": pa.dictionary(pa.int32(), pa.string())})]
    assert [len(batch) for batch in (first_batch, *batches)] == [2, 5, 3]


def test_schema_string_has_groups_and_annotations_and_is_equal_for_equal_schemas():
    schemas = [pq.read_metadata(write_to_buffer(TABLE)).schema for _ in range(2)]
    schema_string = format_parquet_schema(schemas[0])
    assert schema_string == format_parquet_schema(schemas[1])
    assert "group field_id=-1 point {" in schema_string
    assert "name (String)" in schema_string


def test_aborted_writer_is_not_closed_again_by_its_finalizer(monkeypatch):
    close_calls = []

    def fail_to_close(self):
        close_calls.append(None)
        raise OSError("disk full")

    writer = pq.ParquetWriter(io.BytesIO(), TABLE.schema)
    monkeypatch.setattr(pq.ParquetWriter, "close", fail_to_close)
    abort_writer(writer)
    writer.__del__()
    assert len(close_calls) == 1
