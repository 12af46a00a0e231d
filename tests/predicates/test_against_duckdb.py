"""Test that random predicates select the same rows as DuckDB, on stored columns and on partition keys.

The oracle is DuckDB on the typed table, except that NaN and a division by zero are null.
"""

import datetime as dt
import random
import re
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import lda_stage
from lda_stage.config import predicate_parser
from lda_stage.dataset.discovery import discover_files
from lda_stage.dataset.fragments import Operand
from lda_stage.dataset.partitioning import format_partition_directory
from lda_stage.predicates.binder import bind_predicate
from lda_stage.predicates.pruning import prune_partitions
from tests.helpers import fit_model, make_blobs, make_config, make_table, read_output, write_parquet

N_ROWS = 36
ZONE = "Europe/Berlin"
DAYS = [dt.date(2026, 3, 29), dt.date(2026, 9, 30), dt.date(2026, 12, 1), dt.date(2026, 12, 2)]
TIMES = [
    dt.datetime.combine(day, dt.time(*time_fields)) for day in DAYS for time_fields in [(0, 0), (0, 30), (23, 30, 5)]
]
UUIDS = [UUID(int=0xAB << shift) for shift in (0, 40, 120)]
# Each column has a type family, an Arrow type, values, and a flag that says whether it can be a partition key.
COLUMNS = {
    "tiny": ("int", pa.int8(), [-128, -3, 0, 2, 127], True),
    "byte": ("int", pa.uint8(), [0, 1, 6, 255], True),
    "month": ("int", pa.int32(), [2, 6, 11], True),
    "big": ("int", pa.int64(), [-7, 0, 3, 2**31 + 1], True),
    "huge": ("number", pa.uint64(), [0, 5, 199, 2**63 + 1], True),
    "half": ("number", pa.float16(), [-1.5, 0.0, 0.25, np.nan], False),
    "single": ("number", pa.float32(), [-2.5, 0.0, 0.1, np.nan], False),
    "real": ("number", pa.float64(), [-4.0, 0.0, 0.1, 2.5, 1000.0, np.inf, np.nan], True),
    "money": ("number", pa.decimal128(9, 2), list(map(Decimal, ["-0.50", "0.00", "2.50", "100.25"])), True),
    "wide": ("number", pa.decimal256(20, 3), list(map(Decimal, ["-0.125", "0.000", "6.000"])), False),
    "name": ("text", pa.string(), ["a", "B", " ab ", "it's", "a-b-c", "花_1", "12"], True),
    "tag": ("text", pa.dictionary(pa.int8(), pa.large_string()), ["a", "b%", "AB"], True),
    "flag": ("bool", pa.bool_(), [True, False], True),
    "day": ("date", pa.date32(), DAYS, True),
    "at": ("time", pa.timestamp("ms"), TIMES, True),
    "fine": ("time", pa.timestamp("ns"), TIMES, True),
    "local": ("zoned", pa.timestamp("us", ZONE), TIMES, False),
    "clock": ("clock", pa.time64("us"), [dt.time(0), dt.time(8, 30), dt.time(23, 59, 1)], True),
    "user": ("uuid", pa.uuid(), [uuid.bytes for uuid in UUIDS], True),
}
LITERALS = {
    "int": ["0", "2", "6", "-3", "199"],
    "number": ["0.1", "2.5", "-0.5", "6", "1e3"],
    "text": ["'a'", "'B'", "'-'", "'it''s'", "'ab'"],
    "bool": ["TRUE", "FALSE"],
    "date": [f"DATE '{day}'" for day in DAYS],
    "time": [f"TIMESTAMP '{time}'" for time in TIMES],
    "zoned": [f"TIMESTAMPTZ '{time}+01:00'" for time in TIMES],
    "clock": ["TIME '08:30:00'"],
    "uuid": [f"'{uuid}'" for uuid in UUIDS],
}
QUOTED_LITERALS = {
    "int": ["'6'", "'02'"],
    "date": [f"'{day}'" for day in DAYS],
    "clock": ["'08:30'"],
    "bool": ["'true'"],
}
QUOTED_LITERALS |= dict.fromkeys(["time", "zoned"], ("'2026-12-01'", "'2026-12-01 00:30'", "'2026-09-30T23:30:05'"))
CONDITIONAL_TEMPLATES = [
    "coalesce({0}, {0})",
    "ifnull({0}, {0})",
    "nullif({0}, {0})",
    "greatest({0}, {0})",
    "least({0}, {0})",
]
CONDITIONAL_TEMPLATES += ["CASE WHEN <bool> THEN {0} ELSE {0} END"]
# Where DuckDB's syntax differs, it follows `=>`.
EXPRESSION_TEMPLATES = {
    "int": """length(<text>); char_length(<text>); strpos(<text>, <text>); extract(year FROM <date>); -(<int>)
        extract(hour FROM <zoned>); date_part('dow', <time>); extract(epoch FROM <zoned>)::BIGINT; (<int> + <int>)
        (<int> - <int>); abs(<int>); try_cast(<text> AS INTEGER); CAST(<bool> AS INTEGER); sign(<int>)
        year(<time>); quarter(<date>); week(<zoned>); weekofyear(<date>); dayofyear(<zoned>); dayofmonth(<time>)
        dayofweek(<zoned>); weekday(<date>); isodow(<time>); minute(<clock>); second(<zoned>)
        date_diff('day', <date>, <time>); datediff('hour', <zoned>, <zoned>)
        (<int> % <int>) => modulo(<int>, <int>); (2 * mod(<int>, <int>)) => (2 * modulo(<int>, <int>))""",
    "number": """<int>; (<number> + <number>); (<number> - <number>); (<number> * 2.5); (<int> * <int>::DOUBLE)
        (<number> / <number>) => quotient(<number>, <number>); sqrt(<number>); ln(<number>); log(<number>)
        log10(<number>); log2(<number>); log(3, <number>); exp(<number>); pow(<number>, 0.5); power(<number>, 2)
        ceil(<number>); floor(<number>); round(<number>); round(<number>, 1); abs(<number>); sign(<number>)
        CAST(<number> AS DOUBLE); try_cast(<number> AS SMALLINT)""",
    "text": """lower(<text>); upper(<text>); trim(<text>); ltrim(<text>); rtrim(<text>, 'b '); left(<text>, 2)
        right(<text>, 1); substr(<text>, 2); substring(<text>, 1, 2); substring(<text> FROM 2 FOR 1)
        trim(LEADING 'a' FROM <text>); replace(<text>, <text>, 'x'); split_part(<text>, '-', 2); (<text> || <text>)
        concat(<text>, <text>); strftime(<time>, '%Y-%m %H'); strftime(<zoned>, '%d'); CAST(length(<text>) AS TEXT)""",
    "date": "CAST(<time> AS DATE); (<zoned>)::DATE; date(<zoned>); date(<time>); try_cast(<text> AS DATE)",
    "time": "CAST(<date> + 1 AS TIMESTAMP); (<time> - INTERVAL 1 DAY); (<date> + INTERVAL '2' HOUR)",
    "bool": """(<bool> AND <bool>); (<bool> OR <bool>); (NOT <bool>); (<bool> IS TRUE); (<bool> IS NOT FALSE)
        (<text> LIKE 'a%'); (<text> NOT LIKE '%b_'); (<text> ILIKE 'A%'); starts_with(<text>, <text>)
        ends_with(<text>, 'b'); regexp_like(<text>, '^[a-b]') => regexp_matches(<text>, '^[a-b]'); (<date> < <time>)
        (CASE <int> WHEN 2 THEN TRUE WHEN 6 THEN <bool> END)""",
}
COMPARISON_TEMPLATES = [
    f"({{0}} {operator} {{1}})" for operator in ("=", "==", "!=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM")
]
COMPARISON_TEMPLATES += [
    "({0} <=> {1}) => ({0} IS NOT DISTINCT FROM {1})",
    "({0} BETWEEN {1} AND {1})",
    "({0} IN ({1}, {1}))",
]
COMPARISON_TEMPLATES += [
    "({0} NOT BETWEEN {1} AND {1})",
    "({0} NOT IN ({1}, {1}))",
    "({0} IS NULL)",
    "({0} IS NOT NULL)",
]


def generate_expression(rng, family, depth, column_names):
    """Return a random expression of type `family`, in lda-stage's syntax and in DuckDB's."""
    if family.startswith("any_"):
        family = family.removeprefix("any_")
        if family in QUOTED_LITERALS and rng.random() < 0.4:
            return (rng.choice(QUOTED_LITERALS[family]),) * 2
        if rng.random() < 0.5:
            return (rng.choice(LITERALS[family]),) * 2
    family_columns = [name for name in column_names if COLUMNS[name][0] == family]
    templates = re.split(r"; |\n +", EXPRESSION_TEMPLATES[family]) if family in EXPRESSION_TEMPLATES else []
    if depth <= 0 or rng.random() < (0.05 if family == "bool" else 0.35):
        if not family_columns:
            return (rng.choice(LITERALS[family]),) * 2
        name = rng.choice(family_columns)
        return name, f'"{name}"'
    if family == "bool" and rng.random() < 0.6:
        operand_family = COLUMNS[rng.choice(column_names)][0]
        template = rng.choice(COMPARISON_TEMPLATES).format(f"<{operand_family}>", f"<any_{operand_family}>")
    else:
        template = rng.choice(templates if templates and rng.random() < 0.85 else CONDITIONAL_TEMPLATES).format(
            f"<{family}>"
        )
    template, _, duckdb_template = template.partition(" => ")
    operands = [
        generate_expression(rng, operand_family, depth - 1, column_names)
        for operand_family in re.findall(r"<(\w+)>", template)
    ]
    expression = re.sub(r"<\w+>", "{}", template).format(*(operand[0] for operand in operands))
    duckdb_expression = re.sub(r"<\w+>", "{}", duckdb_template or template).format(
        *(operand[1] for operand in operands)
    )
    return expression, f"no_nan({duckdb_expression})" if family == "number" else duckdb_expression


@pytest.fixture(scope="module")
def typed_table():
    rng = random.Random(0)
    columns = {}
    for name, (_, data_type, values, _) in COLUMNS.items():
        column_values = [*values, None, *rng.choices([*values, None], k=N_ROWS - len(values) - 1)]
        columns[name] = pa.array(
            rng.sample(column_values, N_ROWS), pa.float32() if data_type == pa.float16() else data_type
        ).cast(data_type)
    return pa.table(columns)


def make_duckdb_oracle(typed_table):
    duckdb_types = {"half": pa.float32(), "wide": pa.decimal128(20, 3), "tag": pa.string()}
    rows = pa.table({name: typed_table[name].cast(duckdb_types.get(name, typed_table[name].type)) for name in COLUMNS})
    database = duckdb.connect()
    database.register("rows", rows.append_column("id", [range(N_ROWS)]))
    database.execute(f"""
        SET TimeZone = '{ZONE}';
        CREATE MACRO no_nan(x) AS CASE WHEN NOT isnan(x::DOUBLE) THEN x END;
        CREATE MACRO quotient(a, b) AS CASE WHEN b != 0 THEN a / b END;
        CREATE MACRO modulo(a, b) AS CASE WHEN b != 0 THEN a % b END;
        CREATE TABLE t AS SELECT * REPLACE (
            tiny::BIGINT AS tiny, byte::BIGINT AS byte, huge::HUGEINT AS huge,
            no_nan(half) AS half, no_nan(single) AS single, no_nan(real) AS real) FROM rows""")
    return lambda predicate: [
        row[0] for row in database.sql(f"SELECT id FROM t WHERE {predicate} ORDER BY id").fetchall()
    ]


def generate_cases(typed_table, seed, count, column_names):
    """Yield up to `count` random predicates on `column_names`, each with the ids that DuckDB selects."""
    rng = random.Random(seed)
    select_ids = make_duckdb_oracle(typed_table)
    for _ in range(count):
        predicate, duckdb_predicate = generate_expression(rng, "bool", 3, column_names)
        if "TIMESTAMPTZ" in predicate and "local" not in predicate:
            continue  # Without a zoned column, lda-stage evaluates in UTC.
        try:
            yield predicate, select_ids(duckdb_predicate)
        except duckdb.BinderException, duckdb.ConversionException, duckdb.OutOfRangeException:
            continue


def write_partitioned_table(typed_table, keys):
    """Write one file per row, partitioned by `keys`, with pandas' formats, a padded month and both null markers."""
    rows = make_table(*make_blobs(N_ROWS))
    for name in COLUMNS.keys() - keys:
        rows = rows.append_column(name, typed_table[name])
    for row_index, row in enumerate(typed_table.select(keys).to_pylist()):
        partition_values = {name: value if value is None else str(value) for name, value in row.items()}
        partition_values |= {"month": f"{row['month']:02}"} if row.get("month") else {}
        directory = format_partition_directory(partition_values)
        if row_index % 2:
            directory = directory.replace("__HIVE_DEFAULT_PARTITION__", "NULL")
        write_parquet(rows[row_index : row_index + 1], f"in/{directory}/{row_index}.parquet")


PARTITION_KEYS = [name for name, (*_, is_key) in COLUMNS.items() if is_key]


def test_generated_predicates_cover_every_function_and_column(typed_table):
    words = set(
        re.findall(
            r"\w+", " ".join(predicate for predicate, _ in generate_cases(typed_table, 1, 700, list(COLUMNS))).lower()
        )
    )
    assert {*predicate_parser.FUNCTIONS, *COLUMNS} - words == set()


def test_predicates_on_stored_columns_match_duckdb(typed_table):
    operands = {field.name: Operand(field.type) for field in typed_table.schema}
    for predicate, expected_ids in generate_cases(typed_table, 1, 700, list(COLUMNS)):
        bound_predicate = bind_predicate(
            predicate_parser.parse_formatted_sql(
                predicate_parser.format_sql(predicate_parser.parse_predicate(predicate, "where"))
            ),
            "where",
            operands,
        )
        assert np.flatnonzero(bound_predicate.evaluate(typed_table, N_ROWS)).tolist() == expected_ids, predicate


@pytest.mark.slow
def test_predicates_on_partition_keys_match_duckdb(typed_table):
    write_partitioned_table(typed_table, PARTITION_KEYS)
    dataset = discover_files(["in"], {})
    ids, partitions = zip(
        *((int(Path(fragment.file_info.path.name).stem), fragment.partition) for fragment in dataset.fragments),
        strict=True,
    )
    for predicate, expected_ids in generate_cases(typed_table, 2, 500, PARTITION_KEYS):
        results = prune_partitions(predicate, "where", dataset, partitions)
        assert (
            sorted(row_id for row_id, is_selected in zip(ids, results, strict=True) if is_selected is True)
            == expected_ids
        ), predicate


@pytest.mark.slow
def test_transform_with_predicates_on_keys_and_columns_matches_duckdb(typed_table):
    write_partitioned_table(typed_table, ["month", "day", "name"])
    model = fit_model()
    for predicate, expected_ids in generate_cases(typed_table, 3, 50, list(COLUMNS)):
        if expected_ids:
            lda_stage.transform(make_config(input__where=predicate, output__keep="id"), model=model)
            assert sorted(read_output()["id"].to_pylist()) == expected_ids, predicate
