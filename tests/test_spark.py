"""Spark writes the input and reads the output, in a time zone with daylight saving time. These tests need Java 17."""

import os
import shutil
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.sql import build_query
from tests.helpers import (
    assert_rejected,
    compute_reference_scores,
    make_blobs,
    make_iris_table,
    read_scores,
    run_job,
    write_parquet,
)
from tests.sql import test_derived
from tests.sql.edge_case_table import build_query_and_batch_scores
from tests.sql.scenarios import QUERY_COLUMNS, SPARK_SEEDS, build_scenario

TIME_ZONE = "America/New_York"
X, Y = make_blobs(600)
X[::2, 1] = 0
PASSTHROUGH_COLUMNS = ["seen", "until", "local", "price", "other", "wait", "visits", "code", "payload", "label"]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    if not shutil.which("java") and not os.environ.get("JAVA_HOME"):
        pytest.skip("Spark needs Java")
    session = pytest.importorskip("pyspark.sql", reason="`make spark` installs it").SparkSession
    settings = {
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "ui.enabled": "false",
        "sql.session.timeZone": TIME_ZONE,
        "sql.shuffle.partitions": "2",
        "sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        builder = session.builder.master("local[2]").config(
            map={f"spark.{key}": value for key, value in settings.items()}
        )
        with builder.getOrCreate() as spark_session:
            yield spark_session


def make_events(spark):
    from pyspark.ml.linalg import Vectors

    def make_vector(i, row):
        return Vectors.dense(row) if i % 2 else Vectors.sparse(4, {j: value for j, value in enumerate(row) if value})

    rows = [(i, int(Y[i]), make_vector(i, row), make_vector(i + 1, row)) for i, row in enumerate(X.tolist())]
    return spark.createDataFrame(rows, ["id", "y", "features", "other"]).selectExpr(
        "id",
        "features",
        "other",
        "cast(y as decimal(38, 0)) as label",
        "timestamp_micros(1793498400123456 + id * 240000000) as seen",  # spans the end of daylight saving time
        "timestamp'9999-12-31 12:00:00' as until",
        "timestamp_ntz'2026-03-08 02:30:00' as local",
        "cast(id / 7 as decimal(38, 18)) as price",
        "make_dt_interval(0, cast(id as int)) as wait",
        "array(named_struct('at', timestamp_seconds(id), 'page', 'home')) as visits",
        "cast('ab' as varchar(5)) as code",
        """parse_json(concat('{"a": ', id, '}')) as payload""",
        "to_date(timestamp_micros(1793498400123456 + id * 240000000)) as day",
    )


@pytest.mark.parametrize("timestamp_type", ["INT96", "TIMESTAMP_MICROS"])
def test_spark_joins_input_with_output(spark, timestamp_type):
    spark.conf.set("spark.sql.parquet.outputTimestampType", timestamp_type)
    make_events(spark).write.partitionBy("day").parquet(str(Path("in").resolve()))
    result = run_job(input__features="features", output__predict=True, fit__holdout={"by": "id", "share": 1e-9})
    input_frame, output_frame = (
        spark.read.parquet(str(Path(path).resolve())) for path in ("in", f"{result.path}/data")
    )

    assert [output_frame.schema[name] for name in [*PASSTHROUGH_COLUMNS, "day"]] == [
        input_frame.schema[name] for name in [*PASSTHROUGH_COLUMNS, "day"]
    ]
    keys = [name for name in PASSTHROUGH_COLUMNS if name != "payload"]  # Spark cannot compare variants
    joined = input_frame.join(output_frame.withColumnRenamed("payload", "output_payload"), ["id", "day", *keys])
    score_rows = joined.where("to_json(payload) = to_json(output_payload)").orderBy("id").select("ld1", "ld2").collect()
    assert_allclose(np.array(score_rows), compute_reference_scores(X, Y), atol=1e-9)
    assert output_frame.where("prediction = label").count() == round(600 * result.accuracy["fitted"])

    connection = duckdb.connect()
    connection.sql(f"SET TimeZone = '{TIME_ZONE}'")
    tables = "'in/*/*.parquet' JOIN 'out/current/data/*/*.parquet' USING (id, day, seen, until, local, price, visits)"
    assert connection.sql(f"SELECT count(*) FROM {tables}").fetchall() == [(600,)]


def test_spark_trains_on_passthrough_vector_and_scores(spark):
    from pyspark.ml.classification import LogisticRegression
    from pyspark.ml.feature import VectorAssembler

    make_events(spark).select("label", "features", "other").write.parquet(str(Path("in").resolve()))
    output_frame = spark.read.parquet(f"{run_job(input__features='features').path}/data")
    assembled = VectorAssembler(inputCols=["ld1", "ld2", "other"], outputCol="features").transform(output_frame)
    assert LogisticRegression(maxIter=10).fit(assembled).summary.accuracy > 0.9


def test_appends_with_new_field_or_other_calendar_are_unified(spark):
    ancient_columns = ["date'0001-01-01' as born", "timestamp'1800-01-01 00:00:00' as founded"]
    for mode, fields in (("LEGACY", "'a', 1"), ("CORRECTED", "'a', 1, 'b', 2")):
        for type_name in ("datetime", "int96"):
            spark.conf.set(f"spark.sql.parquet.{type_name}RebaseModeInWrite", mode)
        rows = make_events(spark).selectExpr(
            "id", "label", "features", f"named_struct({fields}) as s", *ancient_columns
        )
        rows.write.mode("append").parquet(str(Path("in").resolve()))
    output_frame = spark.read.parquet(f"{run_job(input__features='features').path}/data")
    assert output_frame.where("born = date'0001-01-01' and founded = timestamp'1800-01-01 00:00:00'").count() == 1200
    assert output_frame.where("s.a = 1 and s.b is null").count() == 600


def test_inconsistently_shredded_variant_is_rejected_and_remedy_works(spark):
    rows = make_events(spark).selectExpr(
        "label", "features", """parse_json(if(id < 300, '{"a": 1}', '{"b": "x"}')) as v"""
    )
    rows.write.parquet(str(Path("in").resolve()))
    setting = "spark.sql.variant.writeShredding.enabled"
    assert_rejected(3, "'v'", setting, input__features="features")
    spark.conf.set(setting, "false")
    rows.write.mode("overwrite").parquet(str(Path("in").resolve()))
    output_frame = spark.read.parquet(f"{run_job(input__features='features').path}/data")
    assert output_frame.where("variant_get(v, '$.b', 'string') = 'x'").count() == 300


@pytest.mark.parametrize("missing", ["mean", "skip"])
def test_sql_returns_batch_scores(spark, missing):
    query, batch_scores = build_query_and_batch_scores(missing, "spark")
    spark.read.parquet(str(Path("in").resolve())).createOrReplaceTempView("events")
    score_rows = spark.sql(query).orderBy("id").select("ld1", "ld2").collect()
    assert_allclose(np.array(score_rows, float), batch_scores, atol=1e-9, rtol=0)


@pytest.mark.parametrize("seed", SPARK_SEEDS)
def test_sql_returns_batch_scores_on_random_table(spark, seed, tmp_path):
    scenario = build_scenario(seed, tmp_path)
    spark.read.parquet(str(scenario.directory)).createOrReplaceTempView("events")
    rows = sorted(spark.sql(scenario.build_query("spark")).select("id", *QUERY_COLUMNS).collect())
    scenario.assert_query_rows([row[1:] for row in rows])


def test_sql_rejects_score_column_and_category_of_other_type(spark):
    write_parquet(make_iris_table(c=["02", "3"] * 75))
    query = build_query(lda_stage.load(run_job(input__categorical="c").path), "events", "spark", "ld")
    rows = spark.read.parquet(str(Path("in").resolve()))
    rows.withColumn("ld2", rows.x0).createOrReplaceTempView("events")
    with pytest.raises(Exception, match="AMBIGUOUS_REFERENCE"):
        spark.sql(query)
    rows.withColumn("c", rows.c.cast("int")).createOrReplaceTempView("events")
    with pytest.raises(Exception, match="has a value that is not text"):
        spark.sql(query).collect()


def test_sql_accepts_vectors_as_arrays_and_rejects_missing_value(spark):
    from pyspark.ml.functions import vector_to_array

    make_events(spark).select("id", "features", "label").write.parquet(str(Path("in").resolve()))
    query = build_query(lda_stage.load(run_job(input__features="features").path), "events", "spark", "ld")
    make_events(spark).withColumn("features", vector_to_array("features")).createOrReplaceTempView("events")
    assert_allclose(
        spark.sql(query).orderBy("id").select("ld1", "ld2").collect(), compute_reference_scores(X, Y), atol=1e-9
    )
    spark.sql("SELECT array(1d, 2d, double('nan'), 4d) AS features").createOrReplaceTempView("events")
    with pytest.raises(Exception, match="a feature is null, NaN or infinite"):
        spark.sql(query).collect()


def test_query_computes_derived_columns_as_the_job_does(spark):
    model = test_derived.fit_derived_model()
    spark.read.parquet(str(Path("in").resolve())).createOrReplaceTempView("events")
    rows = spark.sql(build_query(model, "events", "spark", "ld")).select("id", "ld1").collect()
    assert_allclose(np.array(sorted(rows))[:, 1:], read_scores(), atol=1e-9)
