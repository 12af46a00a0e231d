"""Dataset descriptions: file discovery, Hive partitions, fragments, and their division into tasks."""
