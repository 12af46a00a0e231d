"""FisherLDA on Dask collections pairs each row with its own label and weight, or raises DataError."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from numpy.testing import assert_allclose

from lda_stage import DataError
from lda_stage.sklearn import FisherLDA

ROW_COUNT = 360
FEATURES = ["x0", "x1", "x2"]


def create_rows():
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 3, ROW_COUNT)
    rows = pd.DataFrame(generator.normal(size=(ROW_COUNT, 3)) + 2 * np.eye(3)[labels], columns=FEATURES)
    unused_columns = {f"unused{index}": 0.0 for index in range(6)}
    weights = generator.integers(1, 5, ROW_COUNT)
    return rows.assign(label=labels, weight=weights, key=generator.permutation(ROW_COUNT), **unused_columns)


ROWS = create_rows()


@pytest.fixture(scope="module")
def parquet_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    dd.from_pandas(ROWS, npartitions=4).to_parquet(directory, write_index=False)
    return directory


@pytest.fixture
def frame(parquet_directory):
    """A column selection, for which Dask's optimizer reads several files into one partition."""
    return dd.read_parquet(parquet_directory, columns=[*FEATURES, "label", "weight", "key"])


def create_lookup(partition_count):
    return dd.from_pandas(pd.DataFrame({"key": np.arange(ROW_COUNT)[::-1], "extra": 1}), npartitions=partition_count)


def shuffle_rows(partition):
    return partition.sample(frac=1)


UNORDERED_OPERATIONS = {
    "broadcast_join": lambda frame: frame.merge(create_lookup(2), on="key", broadcast=True),
    "left_broadcast_join": lambda frame: frame.merge(create_lookup(2), on="key", how="left", broadcast=True),
    "hash_join": lambda frame: frame.merge(create_lookup(3), on="key", broadcast=False),
    "outer_join": lambda frame: frame.merge(create_lookup(3), on="key", how="outer"),
    "right_join": lambda frame: create_lookup(1).merge(frame, on="key", how="right"),
    "single_partition_left_operand": lambda frame: create_lookup(1).merge(frame, on="key"),
    "disk_shuffle": lambda frame: frame.shuffle("key", shuffle_method="disk"),
    "task_shuffle": lambda frame: frame.shuffle("key", shuffle_method="tasks"),
    "set_index": lambda frame: frame.set_index("key"),
    "sort_with_ties": lambda frame: frame.sort_values("weight"),
    "drop_duplicates": lambda frame: frame.drop_duplicates("key"),
    "groupby": lambda frame: frame.groupby("key").first(split_out=2),
    "filtered_shuffle": lambda frame: frame.shuffle("key").query("weight > 1").repartition(npartitions=2),
    "delayed_shuffle": lambda frame: dd.from_delayed(frame.shuffle("key").to_delayed(), meta=frame.head(0)),
}
ORDERED_OPERATIONS = {
    "filter": lambda frame: frame[frame["weight"] > 1].dropna(),
    "partition_selection": lambda frame: frame.partitions[[3, 1, 2]],
    "fewer_partitions": lambda frame: frame.repartition(npartitions=2),
    "more_partitions": lambda frame: frame.repartition(npartitions=9),
    "concat": lambda frame: dd.concat([frame, frame]),
    "inner_lookup_join": lambda frame: frame.merge(create_lookup(1), on="key"),
    "left_lookup_join": lambda frame: frame.merge(create_lookup(1).compute(), on="key", how="left"),
    "scalar_broadcast": lambda frame: frame.assign(x0=frame["x0"] - frame["x0"].mean()),
    "window": lambda frame: frame.assign(x0=frame["x0"].cumsum(), x1=frame["x1"].shift(1).fillna(0)),
    "sample": lambda frame: frame.sample(frac=0.8, random_state=0),
    "random_split": lambda frame: frame.random_split([0.7, 0.3], random_state=0, shuffle=True)[0],
    "map_partitions": lambda frame: frame.map_partitions(lambda partition: partition[::-1]),
    "persisted_shuffle": lambda frame: frame.shuffle("key").persist(),
    "from_delayed": lambda frame: dd.from_delayed(frame.to_delayed(), meta=frame.head(0)),
}


def fit_columns(rows):
    return FisherLDA().fit(rows[FEATURES], rows["label"], rows["weight"])


def assert_same_fit(actual, expected):
    assert_allclose(actual.scalings_, expected.scalings_, atol=1e-10)
    assert_allclose(actual.eigenvalues_, expected.eigenvalues_)


def check_unordered_frame(frame):
    rows = frame.compute()
    expected = fit_columns(rows)
    assert_same_fit(fit_columns(frame), expected)
    with pytest.raises(DataError, match="cannot be paired by position"):
        FisherLDA().fit(frame[FEATURES], rows["label"])
    with pytest.raises(DataError, match="no fixed order"):
        expected.predict(frame[FEATURES])


def check_ordered_frame(frame):
    rows = frame.compute()
    expected = fit_columns(rows)
    assert_same_fit(FisherLDA().fit(frame[FEATURES], frame["label"].compute(), rows["weight"]), expected)
    assert_same_fit(FisherLDA().fit(rows[FEATURES], frame["label"], rows["weight"]), expected)
    assert_allclose(expected.transform(frame[FEATURES]), expected.transform(frame[FEATURES].compute()), atol=1e-12)


@pytest.mark.parametrize("operation", UNORDERED_OPERATIONS)
def test_unordered_rows_are_paired_only_within_one_frame(frame, operation):
    check_unordered_frame(UNORDERED_OPERATIONS[operation](frame))


@pytest.mark.parametrize("operation", ORDERED_OPERATIONS)
def test_ordered_rows_match_compute(frame, operation):
    check_ordered_frame(ORDERED_OPERATIONS[operation](frame))


def test_every_method_checks_row_order(frame):
    joined_frame = UNORDERED_OPERATIONS["broadcast_join"](frame)
    rows = joined_frame.compute()
    estimator = fit_columns(rows)
    accuracy = estimator.score(joined_frame[FEATURES], joined_frame["label"], joined_frame["weight"])
    assert accuracy == pytest.approx(estimator.score(rows[FEATURES], rows["label"], rows["weight"]))
    for method in (FisherLDA().fit, FisherLDA().partial_fit, estimator.score):
        with pytest.raises(DataError, match="cannot be paired by position"):
            method(joined_frame[FEATURES], joined_frame["label"], sample_weight=rows["weight"])
        with pytest.raises(DataError, match="cannot be paired by position"):
            method(rows[FEATURES], joined_frame["label"])
    for method in (estimator.transform, estimator.predict_proba, estimator.decision_function):
        with pytest.raises(DataError, match="no fixed order"):
            method(joined_frame[FEATURES])


def test_arrays_of_filtered_frame_are_paired(frame):
    filtered_frame = frame[frame["weight"] > 1]
    arrays = (filtered_frame[columns].to_dask_array() for columns in (FEATURES, "label", "weight"))
    assert_same_fit(FisherLDA().fit(*arrays), fit_columns(ROWS[ROWS["weight"] > 1]))


def test_centered_features_are_paired_with_labels_in_memory(frame):
    centered_frame = frame[FEATURES] - frame[FEATURES].mean()
    assert_same_fit(FisherLDA().fit(centered_frame, ROWS["label"], ROWS["weight"]), fit_columns(ROWS))


@pytest.mark.slow
def test_distributed_scheduler_pairs_rows(frame):
    with Client(processes=False, n_workers=2, host="127.0.0.1", protocol="tcp", dashboard_address=None):
        check_unordered_frame(frame.merge(create_lookup(3), on="key", broadcast=False, shuffle_method="p2p"))
        check_ordered_frame(frame.shuffle("key", shuffle_method="p2p").persist())


def test_nondeterministic_partition_function_runs_once_for_all_columns(frame):
    assert_same_fit(fit_columns(frame.map_partitions(shuffle_rows)), fit_columns(ROWS))


def test_sampled_columns_reject_weights_in_memory(frame):
    sampled_frame = frame.sample(frac=1, random_state=0)
    assert_same_fit(fit_columns(sampled_frame), fit_columns(ROWS))
    with pytest.raises(DataError, match="cannot be paired by position"):
        FisherLDA().fit(sampled_frame[FEATURES], sampled_frame["label"], sampled_frame["weight"].compute())


@pytest.mark.parametrize(
    "operation", ["broadcast_join", "disk_shuffle", "task_shuffle", "single_partition_left_operand"]
)
def test_arrays_of_joined_frame_must_come_from_one_array(frame, operation):
    joined_frame = UNORDERED_OPERATIONS[operation](frame)
    array = joined_frame[[*FEATURES, "label", "weight"]].to_dask_array().compute_chunk_sizes()
    assert_same_fit(FisherLDA().fit(array[:, :3], array[:, 3], array[:, 4]), fit_columns(ROWS))
    for labels in (joined_frame["label"].to_dask_array(), array[:, 3].compute()):
        with pytest.raises(DataError, match="cannot be paired by position"):
            FisherLDA().fit(array[:, :3], labels)


def test_shuffle_is_detected_under_any_key_names():
    def concatenate_halves(blocks, index):
        return np.concatenate([block[index::2] for block in blocks])

    graph = {("a", index): block for index, block in enumerate(np.split(ROWS[FEATURES].to_numpy(), 2))}
    graph |= {("b", index, 0): (concatenate_halves, [("a", 0), ("a", 1)], index) for index in range(2)}
    array = da.Array(graph, "b", chunks=((ROW_COUNT // 2,) * 2, (3,)), dtype=float)
    with pytest.raises(DataError, match="cannot be paired by position"):
        FisherLDA().fit(array, ROWS["label"])


def test_shuffle_in_key_name_is_not_a_shuffle():
    array = da.from_array(ROWS[FEATURES].to_numpy(), chunks=100, name="p2p-diskshuffle")
    assert_same_fit(FisherLDA().fit(array, ROWS["label"], ROWS["weight"]), fit_columns(ROWS))


def test_equal_partition_counts_with_different_lengths_are_realigned():
    features = dd.from_delayed([dask.delayed(ROWS[FEATURES][:50]), dask.delayed(ROWS[FEATURES][50:])])
    targets = dd.from_pandas(ROWS, npartitions=2)
    assert_same_fit(FisherLDA().fit(features, targets["label"], targets["weight"]), fit_columns(ROWS))


def test_frame_without_rows_gives_empty_results(frame):
    estimator = fit_columns(ROWS)
    empty_frame = frame.query("key < 0")
    assert estimator.predict(empty_frame[FEATURES]).shape == (0,)
    assert estimator.predict_proba(empty_frame[FEATURES]).shape == (0, 3)
    with pytest.raises(DataError, match="no rows"):
        estimator.score(empty_frame[FEATURES], empty_frame["label"])


def test_lazy_scores_can_be_assigned_to_joined_frame(frame):
    model = fit_columns(ROWS).to_model()
    joined_frame = UNORDERED_OPERATIONS["hash_join"](frame)
    rows = joined_frame.assign(ld1=model.transform(joined_frame)["ld1"])[["key", "ld1"]].compute().sort_values("key")
    assert_allclose(rows["ld1"], model.transform(ROWS.sort_values("key"))[:, 0], atol=1e-12)
