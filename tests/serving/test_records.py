"""`Model.transform` of dicts. tests/sql/test_score_agreement.py checks the scores on random tables."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import lda_stage
from lda_stage.features import records
from tests.helpers import make_blobs, make_config, write_parquet

DAY = datetime.date(2026, 1, 1)
RECORD = {"a": 2, "s": {"b": 1.0}, "v": [1.0, 0.0], "text": "p", "number": 1, "flag": True, "day": DAY}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("records")
    x, y = make_blobs()
    generator = np.random.default_rng(0)
    categories = {"text": ["p", "q", None], "number": [1, 2], "flag": [True, False], "day": [DAY, None]}
    columns = {"label": y, "a": x[:, 0], "s": [{"b": value} for value in x[:, 1]], "v": list(x[:, 2:])}
    columns |= {name: generator.choice(np.array(values, object), 300).tolist() for name, values in categories.items()}
    write_parquet(pa.table(columns), root / "in/part.parquet")
    config = make_config(
        input__path=str(root / "in"),
        input__features=["a", "s.b", "v"],
        input__categorical=list(categories),
        input__missing="mean",
        output__path=str(root / "out"),
    )
    return lda_stage.load(lda_stage.fit(config).path)


def test_one_dict_is_one_row(model):
    table = pa.Table.from_pylist([RECORD])
    assert_allclose(model.transform(RECORD | {"unused": object()}), model.transform(table), strict=True)
    assert_allclose(model.predict_proba(RECORD), model.predict_proba(table), strict=True)
    assert model.predict(RECORD).tolist() == model.predict(table).tolist()
    assert model.transform([]).shape == (0, 2)
    assert model.predict([]).shape == (0,)


@pytest.mark.parametrize(
    ("name", "value", "equivalent_value"),
    [
        ("a", Decimal(2), 2.0),
        ("a", np.int16(2), 2.0),
        ("a", np.inf, None),
        ("s", None, {"b": None}),
        ("v", np.array([1, 0], np.float32), [1.0, 0.0]),
        ("v", [], None),
        ("v", [None, 1], [np.nan, 1.0]),
        ("text", np.nan, None),
        ("text", np.str_("q"), "q"),
        ("number", 2.0, 2),
        ("number", "2", 2),
        ("flag", 0, False),
        ("day", "2026-01-01", DAY),
    ],
)
def test_equivalent_values_have_equal_scores(model, name, value, equivalent_value):
    expected_scores = model.transform(pa.Table.from_pylist([RECORD | {name: equivalent_value}]))
    assert_allclose(model.transform(RECORD | {name: value}), expected_scores)


def test_struct_field_may_be_dotted_key(model):
    assert_allclose(model.transform(RECORD | {"s": "unused", "s.b": 1.0}), model.transform(RECORD))


@pytest.mark.parametrize(
    ("second_record", "message"),
    [
        ({"A" if key == "a" else key: value for key, value in RECORD.items()}, "Row 2: .* 'a'. Did you mean 'A'"),
        (RECORD | {"s": {}}, "Row 2: .* does not contain the feature 's.b'"),
        (RECORD | {"a": "2"}, "'a' does not contain values of one supported type"),
        (RECORD | {"a": 10**400}, "'a' does not contain values of one supported type"),
        (RECORD | {"v": [1.0]}, "Row 2: the vector 'v' has 1 elements, not 2"),
        (RECORD | {"v": ["1", "2"]}, "'v'"),
        (RECORD | {"number": 1.5}, "Row 2: the category 'number' is 1.5"),
        (RECORD | {"text": 1}, "Row 2: the category 'text' is 1"),
        (RECORD | {"text": ["p"]}, "Row 2: the category 'text' is list"),
        ([1, 2], "Row 2: it is a list, expected a dict"),
    ],
)
def test_invalid_record_is_rejected(model, second_record, message):
    with pytest.raises(lda_stage.DataError, match=message):
        model.transform([RECORD, second_record])


@pytest.mark.parametrize(("value", "message"), [("2", "'a' is string, not a number"), ([1, 2], "A dict is one row")])
def test_scalar_feature_must_be_number(model, value, message):
    with pytest.raises(lda_stage.DataError, match=message):
        model.transform(RECORD | {"a": value})


def test_plain_values_are_converted_without_arrow(model, monkeypatch):
    expected_scores = model.transform(RECORD)
    monkeypatch.delattr(records, "to_arrow_array")
    assert_allclose(model.transform(RECORD | {"day": "2026-01-01"}), expected_scores)
