"""Write Delta and Iceberg tables through one interface.

Features that deltalake and pyiceberg cannot write are implemented from the format specifications.
"""

import base64
import json
import os
import uuid
import zlib
from pathlib import Path
from urllib.parse import unquote

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import manifest
from pyiceberg.avro.file import AvroFile, AvroOutputFile
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import DoubleType, LongType
from pyroaring import BitMap64

import lda_stage
from tests.helpers import make_blobs, make_config, make_table, replace_column

_Z85_TRANSLATION = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)


def make_day_rows(day, n_rows=120, first_id=None, **extra_columns):
    first_id = 1000 * day if first_id is None else first_id
    rows = make_table(*make_blobs(n_rows, seed=first_id), day=np.full(n_rows, day), **extra_columns)
    return replace_column(rows, "id", np.arange(n_rows) + first_id)


def _serialize_deletion_vector(positions):
    """Return the serialized bitmap of `positions`, and the same bytes framed by their length and CRC-32."""
    data = (1681511377).to_bytes(4, "little") + BitMap64(positions).serialize()
    return data, len(data).to_bytes(4) + data + zlib.crc32(data).to_bytes(4)


def _encode_z85(data):
    return base64.b85encode(data, pad=True).translate(_Z85_TRANSLATION).decode()


class TableWriter:
    def run(self, command="run", **settings):
        return getattr(lda_stage, command)(make_config(**self.settings | settings))


class Delta(TableWriter):
    format = "delta"

    def __init__(self, rows, by=(), root="in", mapping="name", options=None, **write_options):
        self.root = root
        self.options = options
        self._deleted_positions = {}
        self.settings = {"input__path": root}
        properties = {"delta.enableDeletionVectors": "true", "delta.columnMapping.mode": mapping} if mapping else None
        self._write(rows, partition_by=list(by) or None, configuration=properties, **write_options)

    def _write(self, rows, **write_options):
        deltalake.write_deltalake(self.root, rows, storage_options=self.options, **write_options)

    @property
    def table(self):
        return deltalake.DeltaTable(self.root, storage_options=self.options)

    @property
    def version(self):
        return self.table.version()

    def read_rows(self):
        return read_delta_rows(self.table)

    def list_files(self):
        return [Path(self.root, unquote(path)) for path in pa.table(self.table.get_add_actions())["path"].to_pylist()]

    def append(self, rows):
        self._write(rows, mode="append", schema_mode="merge")

    def delete(self, predicate):
        self.table.delete(predicate)

    def overwrite(self, rows, predicate):
        self._write(rows, mode="overwrite", predicate=predicate)

    def compact(self):
        self.table.optimize.compact()

    def commit_without_data_change(self):
        self.table.alter.set_table_description(uuid.uuid4().hex)
        self.table.create_checkpoint()

    def partition_by(self, *names):
        self._write(self.read_rows(), mode="overwrite", schema_mode="overwrite", partition_by=list(names) or None)

    def read_actions(self, action_type):
        commits = sorted(Path(self.root, "_delta_log").glob("?" * 20 + ".json"))
        return [
            action[action_type]
            for path in commits
            for action in map(json.loads, path.read_text().splitlines())
            if action_type in action
        ]

    def commit(self, *actions):
        Path(self.root, f"_delta_log/{self.version + 1:020}.json").write_text("\n".join(map(json.dumps, actions)))

    def update_logged_sizes(self):
        """Record the current size of each file that a test has overwritten."""
        adds = {Path(self.root, unquote(add["path"])): add for add in self.read_actions("add")}
        self.commit(*({"add": adds[path] | {"size": path.stat().st_size}} for path in self.list_files()))

    def update_metadata(self, update):
        """Commit the table metadata after `update(schema, metadata)` has modified it in place."""
        metadata = self.read_actions("metaData")[-1]
        schema = json.loads(metadata["schemaString"])
        update(schema, metadata)
        self.commit({"metaData": metadata | {"schemaString": json.dumps(schema)}})

    def rename_column(self, old_name, new_name):
        def rename_field(schema, metadata):
            *parents, name = old_name.split(".")
            for parent in parents:
                schema = next(field for field in schema["fields"] if field["name"] == parent)["type"]
                schema = schema.get("elementType") or schema.get("valueType") or schema
            next(field for field in schema["fields"] if field["name"] == name)["name"] = new_name
            metadata["partitionColumns"] = [
                new_name if column == old_name else column for column in metadata["partitionColumns"]
            ]

        self.update_metadata(rename_field)

    def drop_column(self, name):
        self.table.alter.drop_columns([name])

    def widen_column(self, name, type_name):
        protocol = self.read_actions("protocol")[-1]
        features = {key: [*{*protocol[key], "typeWidening"}] for key in ("readerFeatures", "writerFeatures")}
        self.commit({"protocol": protocol | features})
        self.update_metadata(
            lambda schema, _: next(field for field in schema["fields"] if field["name"] == name).update(type=type_name)
        )

    def mark_rows_deleted(self, ids, storage="u"):
        """Delete the rows with `ids` by deletion vectors that are stored in one file, and return its path."""
        fields = json.loads(self.read_actions("metaData")[-1]["schemaString"])["fields"]
        physical_name = next(field for field in fields if field["name"] == "id")["metadata"].get(
            "delta.columnMapping.physicalName", "id"
        )
        add_actions = {unquote(action["path"]): action for action in self.read_actions("add")}
        file_uuid = uuid.uuid4()
        data = b"\1"
        actions = []
        vector_path = Path(self.root, f"dv/deletion_vector_{file_uuid}.bin")
        for file in self.list_files():
            add = add_actions[str(file.relative_to(self.root))]
            positions = np.flatnonzero(np.isin(pq.ParquetFile(file).read([physical_name])[physical_name], ids)).tolist()
            if not set(positions) - self._deleted_positions.setdefault(file, set()):
                continue
            self._deleted_positions[file] |= set(positions)
            bitmap, framed_bitmap = _serialize_deletion_vector(self._deleted_positions[file])
            location = {
                "u": "dv" + _encode_z85(file_uuid.bytes),
                "p": vector_path.absolute().as_uri(),
                "i": _encode_z85(bitmap),
            }[storage]
            vector = {"storageType": storage, "pathOrInlineDv": location, "sizeInBytes": len(bitmap)}
            vector["cardinality"] = len(self._deleted_positions[file])
            if storage != "i":
                vector["offset"] = len(data)
            data += framed_bitmap
            removed_file = {key: add[key] for key in ("path", "deletionVector") if add.get(key)}
            actions += [{"remove": removed_file | {"dataChange": True}}, {"add": add | {"deletionVector": vector}}]
        if actions:
            vector_path.parent.mkdir(exist_ok=True)
            vector_path.write_bytes(data)
            self.commit(*actions)
        return vector_path


def read_delta_rows(table):
    query = deltalake.QueryBuilder().register("rows", table).execute("select * from rows")
    return pa.table(query.read_all()).cast(pa.schema(table.schema().to_arrow()))


class Iceberg(TableWriter):
    format = "iceberg"

    def __init__(self, rows, by=(), root="in", options=None, **properties):
        self.root = root if "://" in root else os.path.abspath(root)
        self.properties = {"uri": f"sqlite:///{os.path.abspath('catalog.db')}"} | (options or {})
        self.catalog = SqlCatalog("default", warehouse="unused", **self.properties)
        self.catalog.create_namespace_if_not_exists("lake")
        self.table = self.catalog.create_table("lake.events", rows.schema, self.root, properties=properties)
        self.settings = {"input__path": None, "input__table": "lake.events", "input__catalog": self.properties}
        self.partition_by(*by)
        self.append(rows)

    @property
    def version(self):
        return self.table.current_snapshot().snapshot_id

    def read_rows(self):
        return self.table.scan().to_arrow()

    def list_files(self):
        return [Path(task.file.file_path) for task in self.table.scan().plan_files()]

    def append(self, rows):
        if set(rows.column_names) - set(self.table.schema().column_names):
            with self.table.update_schema() as update:
                update.union_by_name(rows.schema)
        if len(rows):
            self.table.append(rows)

    def delete(self, predicate):
        self.table.delete(predicate)

    def overwrite(self, rows, predicate):
        self.table.overwrite(rows, predicate)

    def compact(self):
        self.table.overwrite(self.read_rows())

    def commit_without_data_change(self):
        with self.table.transaction() as transaction:
            transaction.set_properties(comment=uuid.uuid4().hex)
            transaction.update_snapshot().fast_append().commit()

    def partition_by(self, *fields):
        """Replace the partition spec with `fields`, each a column name or a (name, transform) pair."""
        for field in self.table.spec().fields:
            self.table.update_spec().remove_field(field.name).commit()
        for field in fields:
            name, transform = (field, IdentityTransform()) if isinstance(field, str) else field
            self.table.update_spec().add_field(name, transform).commit()

    def rename_column(self, old_name, new_name):
        self.table.update_schema().rename_column(old_name, new_name).commit()

    def drop_column(self, name):
        self.table.update_schema().delete_column(name).commit()

    def widen_column(self, name, type_name):
        self.table.update_schema().update_column(name, {"double": DoubleType(), "long": LongType()}[type_name]).commit()

    def mark_rows_deleted(self, ids, storage="parquet", bound_length=None):
        """Delete the rows with `ids` by one position delete file or Puffin file per partition; return the last path."""
        by_partition = {}
        files_by_spec = {}
        delete_path = None
        for task in self.table.scan().plan_files():
            file = task.file
            positions = np.flatnonzero(pc.is_in(self._read_parquet(file.file_path)["id"], pa.array(ids))).tolist()
            if positions:
                key = file.spec_id, repr(file.partition)
                by_partition.setdefault(key, (file.partition, {}))[1][file.file_path] = positions
        for (spec_id, _), (partition, positions_by_path) in by_partition.items():
            delete_path = f"{self.root}/deletes-{uuid.uuid4()}.{storage}"
            data, files = (_serialize_puffin if storage == "puffin" else _serialize_position_deletes)(positions_by_path)
            with self.table.io.new_output(delete_path).create() as sink:
                sink.write(data)
            common_fields = {"content": manifest.DataFileContent.POSITION_DELETES, "partition": partition}
            common_fields |= {
                "file_path": delete_path,
                "file_size_in_bytes": len(data),
                "file_format": manifest.FileFormat(storage.upper()),
            }
            if bound_length:
                lower_bound = min(positions_by_path).encode()[:bound_length]
                upper_bound = max(positions_by_path).encode()
                if len(upper_bound) > bound_length:
                    upper_bound = upper_bound[: bound_length - 1] + bytes([upper_bound[bound_length - 1] + 1])
                common_fields |= {"lower_bounds": {2147483546: lower_bound}, "upper_bounds": {2147483546: upper_bound}}
            for file_fields in files:
                files_by_spec.setdefault(spec_id, []).append(
                    manifest.DataFile.from_args(3, **common_fields, **file_fields)
                )
        self.commit_deletes(files_by_spec)
        return delete_path and Path(delete_path)

    def update_logged_sizes(self):
        update_manifest_sizes(self.table)

    def _read_parquet(self, path):
        with self.table.io.new_input(path).open() as file:
            return pq.ParquetFile(file).read()

    def commit_deletes(self, files_by_spec):
        class DeleteManifestWriter(manifest.ManifestWriterV2):
            _meta = property(lambda self: super()._meta | {"content": "deletes"})

            def content(self):
                return manifest.ManifestContent.DELETES

            def _with_partition(self, _):
                return super()._with_partition(3)

        class DeleteSnapshotProducer(_FastAppendFiles):
            def _manifests(self):
                manifest_files = []
                for spec_id, files in files_by_spec.items():
                    arguments = (
                        self.spec(spec_id),
                        self.schema(),
                        self.new_manifest_output(),
                        self.snapshot_id,
                        "deflate",
                    )
                    with DeleteManifestWriter(*arguments) as writer:
                        for file in files:
                            writer.add(
                                manifest.ManifestEntry.from_args(status=1, snapshot_id=self.snapshot_id, data_file=file)
                            )
                    manifest_files.append(writer.to_manifest_file())
                return manifest_files + self._existing_manifests()

        with self.table.transaction() as transaction:
            DeleteSnapshotProducer(Operation.DELETE, transaction, self.table.io).commit()


def rewrite_manifest(path, update_entry=lambda entry: None, codec="deflate"):
    """Rewrite an Avro file in place. `update_entry` receives a manifest entry as a positional record."""
    file_io = PyArrowFileIO()
    with AvroFile(file_io.new_input(str(path))) as reader:
        records = list(reader)
    for record in records:
        update_entry(record)
    metadata = {**reader.header.meta, "avro.codec": codec}
    with AvroOutputFile(file_io.new_output(str(path)), reader.schema, "entry", metadata=metadata) as writer:
        for record in records:  # Write one block per record.
            writer.write_block([record])


def update_manifest_sizes(table):
    """Record the current size of each data file of an Iceberg `table` in its manifest."""
    path_index = 0 if table.format_version == 1 else 1  # Version 2 puts `content` first.

    def update_size(entry):
        data_file = entry[len(entry) - 1]
        data_file[path_index + 4] = os.path.getsize(data_file[path_index])

    for manifest_file in table.current_snapshot().manifests(table.io):
        rewrite_manifest(manifest_file.manifest_path, update_size)


def _serialize_position_deletes(positions_by_path):
    fields = {"file_path": (pa.string(), "2147483546"), "pos": (pa.int64(), "2147483545")}
    schema = pa.schema(
        [
            pa.field(name, data_type, False, {"PARQUET:field_id": field_id})
            for name, (data_type, field_id) in fields.items()
        ]
    )
    rows = [
        {"file_path": path, "pos": position}
        for path in sorted(positions_by_path)
        for position in positions_by_path[path]
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, schema), sink, row_group_size=7)
    return sink.getvalue().to_pybytes(), [{"record_count": len(rows)}]


def _serialize_puffin(positions_by_path):
    data = b"PFA1"
    blobs = []
    files = []
    for path, positions in positions_by_path.items():
        framed_bitmap = _serialize_deletion_vector(positions)[1]
        properties = {"referenced-data-file": path, "cardinality": str(len(positions))}
        blobs.append({"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1})
        blobs[-1] |= {"offset": len(data), "length": len(framed_bitmap), "properties": properties}
        files.append({"record_count": len(positions), "referenced_data_file": path})
        files[-1] |= {"content_offset": len(data), "content_size_in_bytes": len(framed_bitmap)}
        data += framed_bitmap
    footer = json.dumps({"blobs": blobs}).encode()
    return data + b"PFA1" + footer + len(footer).to_bytes(4, "little") + bytes(4) + b"PFA1", files
