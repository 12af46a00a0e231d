"""Train a logistic regression on a run's reduced rows: python -m pipeline.train OUTPUT [--plot FILE] [--save DIR]"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression

import lda_stage

Split = tuple[np.ndarray, np.ndarray]


def read_splits(run_directory: Path, label: str) -> dict[str, Split]:
    """Return the scores and labels of the fitted and held-out rows, by fit.holdout or by a `split` partition."""
    frame = pl.read_parquet(run_directory / "data").drop_nulls([label, "ld1"])
    is_held_out = pl.col("held_out") if "held_out" in frame.columns else pl.col("split") != "train"
    splits = {"training": frame.filter(~is_held_out), "held-out": frame.filter(is_held_out)}
    return {name: (rows.select(r"^ld\d+$").to_numpy(), rows[label].to_numpy()) for name, rows in splits.items()}


def plot_regions(classifier: LogisticRegression, splits: dict[str, Split], label: str, path: Path) -> None:
    """Plot the decision regions on the first two components, with the other components set to zero."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    scores = np.vstack([x for x, _ in splits.values()])
    grid_x, grid_y = np.meshgrid(
        *(np.linspace(component_scores.min() - 1, component_scores.max() + 1, 500) for component_scores in scores.T[:2])
    )
    grid = np.zeros((grid_x.size, scores.shape[1]))
    grid[:, 0] = grid_x.ravel()
    grid[:, 1] = grid_y.ravel()
    regions = np.searchsorted(classifier.classes_, classifier.predict(grid)).reshape(grid_x.shape)
    colors = colormaps["tab10"]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (name, (x, y)) in zip(figure.subplots(1, 2, sharey=True), splits.items(), strict=True):
        axes.pcolormesh(grid_x, grid_y, colors(regions % 10, alpha=0.18))
        for class_index, value in enumerate(classifier.classes_):
            axes.scatter(*x[y == value][:500, :2].T, color=colors(class_index % 10), s=20, label=str(value))
        axes.set(title=f"{name} rows", xlabel="ld1", ylabel="ld2")
    legend = axes.legend(title=label, loc="upper right")
    for text in (legend.get_title(), *legend.get_texts()):
        text.set_parse_math(False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the stage's output.path")
    parser.add_argument("--plot", type=Path, help="draw the decision regions to this file")
    parser.add_argument(
        "--save", type=Path, help="write the classifier, with the projection that it requires, to this directory"
    )
    args = parser.parse_args()

    # The link is resolved once, so that the data and the model come from the same run.
    run_directory = (args.output / "current").resolve()
    model = lda_stage.load(run_directory)
    splits = read_splits(run_directory, model.label)
    classifier = LogisticRegression(max_iter=1000).fit(*splits["training"])
    for name, (x, y) in splits.items():
        n_correct = int((classifier.predict(x) == y).sum())
        print(f"Accuracy on {name} rows: {n_correct / len(y):.3f} ({n_correct} of {len(y)})")
    if args.plot:
        plot_regions(classifier, splits, model.label, args.plot)
        print(f"Decision regions: {args.plot}")
    if args.save:
        lda_stage.save(model, args.save / "lda")
        np.savez(args.save / "classifier.npz", coef=classifier.coef_, intercept=classifier.intercept_)


if __name__ == "__main__":
    main()
