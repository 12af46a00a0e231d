import logging

import numpy as np
import pytest

from tests.helpers import make_blobs, make_table, run_job, write_parquet


@pytest.mark.parametrize(("missing_policy", "expected_level"), [("skip", logging.WARNING), ("mean", logging.INFO)])
def test_only_skipped_rows_are_logged_as_warning(missing_policy, expected_level, caplog):
    caplog.set_level(logging.INFO)
    x, y = make_blobs(200)
    x[:30, 2] = np.nan
    write_parquet(make_table(x, y))
    run_job(input__missing=missing_policy)
    assert [record.levelno for record in caplog.records if "30 of 200" in record.getMessage()] == [expected_level]
