"""Define an Airflow 3 DAG that runs the stage nightly, and retries it only on exit code 5."""

import json
import os
import subprocess
from datetime import UTC, datetime, timedelta

from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowFailException

PROJECT = os.environ.get("LDA_PROJECT", "/srv/lda")
RETRYABLE_EXIT_CODE = 5


@dag(schedule="15 2 * * *", start_date=datetime(2026, 1, 1, tzinfo=UTC), catchup=False, max_active_runs=1)
def lda_nightly() -> None:
    @task(retries=3, retry_delay=timedelta(minutes=10))
    def reduce() -> str:
        """Return the run's directory, so that later tasks read this run even if another is published."""
        command = [".venv/bin/lda-stage", "run", "configs/nightly.yaml", "--json"]
        process = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True)
        if process.returncode == RETRYABLE_EXIT_CODE:
            raise RuntimeError("lda-stage exited with code 5, a transient error")
        if process.returncode:
            raise AirflowFailException(f"lda-stage exited with code {process.returncode}, a permanent error")
        return json.loads(process.stdout)["path"]

    reduce()


lda_nightly()
