"""Define and generate the synthetic benchmark tables, which are cached on disk."""

import hashlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHMARK_DIRECTORY = Path(os.environ.get("LDA_STAGE_BENCH_DIR", Path(tempfile.gettempdir(), "lda-stage-bench")))


@dataclass(frozen=True)
class TableSpec:
    n_rows: int
    n_features: int
    n_classes: int
    n_files: int
    dtype: str = "float32"
    n_days: int = 0  # This is the number of Hive partitions.
    layout: str = "columns"  # The alternatives are "vector" and "sparse" (Spark ML).
    has_string_labels: bool = False
    rounded: bool = False  # Rounded features have few distinct values, so they are dictionary-encoded.
    codec: str = "snappy"
    row_group_size: int = 1 << 20
    is_sorted: bool = False
    has_schema_drift: bool = False  # Odd-numbered files have wider types and a reversed column order.
    has_nulls: bool = False
    n_passthrough_columns: int = 0  # These columns contain strings.
    large_column: str = ""  # "strings", "nested strings", "last images" or "images" adds a passthrough column.
    weighted: bool = False
    checksums: bool = False
    has_predicate: bool = False  # The job selects half of the rows.

    @property
    def n_components(self) -> int:
        return min(self.n_classes - 1, self.n_features, 32)

    @property
    def feature_names(self) -> list[str]:
        return [f"x{j}" for j in range(self.n_features)] if self.layout == "columns" else ["x"]

    @property
    def path(self) -> Path:
        return BENCHMARK_DIRECTORY / "tables" / hashlib.sha256(repr(self).encode()).hexdigest()[:12]


def generate_table(table: TableSpec) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    temporary_directory = table.path.with_suffix(".partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    rng = np.random.default_rng(7)
    n_rows = table.n_rows // table.n_files
    class_means = rng.normal(0, 0.3, (table.n_features, table.n_classes))
    for file_index in range(table.n_files):
        ids = np.arange(file_index * n_rows, (file_index + 1) * n_rows)
        y = ids * table.n_classes // table.n_rows if table.is_sorted else rng.integers(table.n_classes, size=n_rows)
        x = np.empty((table.n_features, n_rows), table.dtype)
        for j, column in enumerate(x):
            column[:] = rng.standard_normal(n_rows, np.float32) + class_means[j, y]
        x = x.round(1) if table.rounded else x
        labels = (
            pa.array([f"class {class_index}" for class_index in range(table.n_classes)]).take(y)
            if table.has_string_labels
            else y
        )
        columns = {"id": ids, "label": labels, **_build_feature_columns(table, x, rng)}
        columns |= {
            f"note{i}": pa.array(rng.integers(1 << 60, size=n_rows)).cast(pa.string())
            for i in range(table.n_passthrough_columns)
        }
        if table.large_column:
            columns["large"] = _generate_large_column(table.large_column, n_rows, rng)
        if table.weighted:
            columns["weight"] = rng.integers(1, 4, n_rows).astype(np.float32)
        if table.has_schema_drift and file_index % 2:
            columns = dict(reversed((columns | {"x0": x[0].astype(np.float64)}).items()))
        directory = (
            temporary_directory / f"day={file_index % table.n_days + 1}" if table.n_days else temporary_directory
        )
        directory.mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.table(columns),
            directory / f"part-{file_index:06}.parquet",
            compression=table.codec,
            row_group_size=table.row_group_size,
            write_page_checksum=table.checksums,
            store_schema=not table.large_column,  # The Arrow schema would declare the strings as a dictionary.
            dictionary_pagesize_limit=4 << 20 if "strings" in table.large_column else None,
        )
    temporary_directory.rename(table.path)


def _generate_large_column(content: str, n_rows: int, rng: Any) -> Any:
    """Return 100 repeated strings of 20 kB, or images of 150 kB in every row or in the last 2% of the rows."""
    import pyarrow as pa

    if "strings" in content:
        strings = pa.array([rng.bytes(10_000).hex() for _ in range(100)])
        dictionary_array = pa.DictionaryArray.from_arrays(rng.integers(100, size=n_rows, dtype="i4"), strings)
        return dictionary_array if content == "strings" else pa.StructArray.from_arrays([dictionary_array], ["body"])
    n_images = n_rows if content == "images" else n_rows // 50
    return pa.array([None] * (n_rows - n_images) + [rng.bytes(150_000) for _ in range(n_images)], pa.binary())


def _build_feature_columns(table: TableSpec, x: Any, rng: Any) -> dict[str, Any]:
    import numpy as np
    import pyarrow as pa

    n_rows = x.shape[1]
    if table.layout == "vector":
        return {"x": pa.FixedSizeListArray.from_arrays(x.T.ravel(), table.n_features)}
    if table.layout == "sparse":
        rows, indices = np.nonzero(x.T > 1.6)
        offsets = np.searchsorted(rows, np.arange(n_rows + 1)).astype(np.int32)
        list_arrays = [
            pa.ListArray.from_arrays(offsets, values) for values in (indices.astype(np.int32), x[indices, rows])
        ]
        header_fields = [np.zeros(n_rows, np.int8), np.full(n_rows, table.n_features, np.int32)]
        return {"x": pa.StructArray.from_arrays(header_fields + list_arrays, ["type", "size", "indices", "values"])}
    masks = (rng.random(n_rows) < 0.001 if table.has_nulls else None for _ in x)
    return {name: pa.array(column, mask=mask) for name, column, mask in zip(table.feature_names, x, masks, strict=True)}
