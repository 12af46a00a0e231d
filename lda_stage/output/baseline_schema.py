"""The partition baseline as model.json stores it: its column names, and its arrays as a base64 .npz archive."""

import io
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from lda_stage.validation.layout import ProfileLayout, Statistic

if TYPE_CHECKING:
    from lda_stage.validation.baseline import Baseline


class StoredBaseline(msgspec.Struct):
    layout: ProfileLayout
    arrays: bytes


def encode_baseline(baseline: Baseline) -> StoredBaseline:
    buffer = io.BytesIO()
    values = {f"values/{statistic}": array for statistic, array in baseline.values.items()}
    np.savez_compressed(buffer, allow_pickle=False, **vars(baseline.typical), **values)
    return StoredBaseline(baseline.layout, buffer.getvalue())


def decode_baseline(document: dict[str, Any] | None) -> Baseline | None:
    if document is None:
        return None
    from lda_stage.validation.baseline import Baseline, TypicalProfile  # deferred: most models have no baseline

    stored_baseline = msgspec.convert(document, StoredBaseline)
    with np.load(io.BytesIO(stored_baseline.arrays), allow_pickle=False) as archive:
        arrays = dict(archive)
    values = {statistic: arrays.pop(f"values/{statistic}") for statistic in Statistic}
    return Baseline(stored_baseline.layout, TypicalProfile(**arrays), values)
