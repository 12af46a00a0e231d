"""Delta and Iceberg inputs. A table's log lists its live files and deleted rows; `parquet` decodes the files."""
