import os

import pytest
from hypothesis import HealthCheck, settings

from lda_stage.dataset import tasks
from lda_stage.parquet import column_groups, numeric_decoder, streaming
from tests import s3

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No test may reach a real object store, or request credentials from an instance metadata service.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="made-up",
    AWS_SECRET_ACCESS_KEY="made-up",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["pyarrow", "polars", "column_groups"])
def each_decoder(request, monkeypatch):
    """Run the test with each Parquet decoder, by lowering the size thresholds that exclude small test tables."""
    if request.param == "polars":
        monkeypatch.setattr(numeric_decoder, "MIN_POLARS_COLUMNS", 1)
        monkeypatch.setattr(numeric_decoder, "MIN_POLARS_VALUES", 0)
    if request.param == "column_groups":
        monkeypatch.setattr(column_groups, "COLUMN_GROUP_BYTES", 0)
        monkeypatch.setattr(streaming, "MIN_THREADED_BYTES", 0)


@pytest.fixture
def one_task_per_row_group(monkeypatch):
    """Create one task for each row group."""
    monkeypatch.setattr(tasks, "TASK_VALUE_COUNT", 1)


@pytest.fixture(scope="module")
def server():
    with s3.serve_s3() as server:
        yield server


@pytest.fixture
def bucket(server, monkeypatch):
    server.inject_fault = None
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return s3.Bucket(server)
