"""Compare the bases with gradient boosting on labelled tables: python -m benchmarks.basis_quality FILE ...

Each Parquet file has a column `label`. Its string columns are categorical, and all others are numeric or vectors.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline

import lda_stage
from benchmarks.measure import print_header, print_row


def compute_scores(table: pl.DataFrame, is_train: np.ndarray, basis: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        table.with_columns(is_train=is_train).write_parquet(f"{directory}/input.parquet")
        features = table.drop("label")
        columns = {
            "features": features.select(~cs.string()).columns,
            "categorical": features.select(cs.string()).columns,
        }
        config = {
            "input": {"path": f"{directory}/input.parquet", "label": "label", "missing": "mean", **columns},
            "fit": {"where": "is_train", "basis": basis},
            "output": {"path": f"{directory}/output"},
        }
        return lda_stage.load(lda_stage.fit(config).path).transform(features)


def compare_bases(path: Path) -> None:
    table = pl.read_parquet(path)
    y = table["label"].rank("dense").to_numpy()
    is_train = np.random.default_rng(0).random(len(table)) < 0.75
    scorer = get_scorer("roc_auc" if y.max() == 2 else "accuracy")
    features = table.drop("label")
    encoded_features = features.to_dummies(features.select(cs.string()).columns)
    x = np.column_stack([column.to_numpy() for column in encoded_features]).astype(np.float64)
    classifier = LogisticRegression(max_iter=1000)
    candidates = [
        (make_pipeline(SimpleImputer(), LinearDiscriminantAnalysis(), classifier), x),
        (classifier, compute_scores(table, is_train, "spline")),
        (classifier, compute_scores(table, is_train, "rbf")),
        (HistGradientBoostingClassifier(l2_regularization=1, early_stopping=False, random_state=0), x),
    ]
    metrics = [
        scorer(model.fit(rows[is_train], y[is_train]), rows[~is_train], y[~is_train]) for model, rows in candidates
    ]
    linear_metric, _, rbf_metric, boosting_metric = metrics
    gap_closed = (
        f"{(rbf_metric - linear_metric) / (boosting_metric - linear_metric):.2f}"
        if boosting_metric > linear_metric + 0.01
        else ""
    )
    print_row(path.stem, f"{len(table):,}", *(f"{metric:.3f}" for metric in metrics), gap_closed)


if __name__ == "__main__":
    print_header("Table", "Rows", "Linear", "`spline`", "`rbf`", "Boosting", "Gap closed by `rbf`")
    for argument in sys.argv[1:]:
        compare_bases(Path(argument))
