"""Exporting a run's data to a Hive-partitioned or Delta table.

The table contains each row once, scored by one model.
"""

from lda_stage.export.command import export_run

__all__ = ["export_run"]
