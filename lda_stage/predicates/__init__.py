"""SQL predicates: bound to column types on the driver, used to prune partitions, and evaluated by DuckDB."""
