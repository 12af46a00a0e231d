"""Reading and writing of Parquet files. Only this package parses their footers."""
