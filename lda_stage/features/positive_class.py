"""The positive class of a two-class label: the one that `input.positive` names, or by default the rarer one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lda_stage.errors import DataError, format_names


def parse_labels(label_strings: Iterable[str], classes: Sequence[Any]) -> Iterator[Any]:
    """Yield the label that each of `label_strings`, from a config, denotes. The label may be absent from `classes`."""
    label_by_string = {str(label): label for label in classes}
    for label_string in label_strings:
        label = label_by_string.get(label_string, label_string)
        if label_string not in label_by_string:
            with suppress(pa.ArrowException):  # The caller reports a string that cannot be cast as an unknown label.
                label = pa.scalar(label_string).cast(pa.scalar(classes[0]).type).as_py()
        yield label


def find_positive_index(positive: str | None, classes: Sequence[Any], code_names: Sequence[str] = ()) -> int | None:
    """Return the index in `classes` of `positive`, the value of input.positive, or None if that is None.

    `classes` are the labels as displayed to users. `code_names` are the names of a Hugging Face ClassLabel's codes.
    """
    if positive is None:
        return None
    if len(classes) != 2:
        raise DataError(
            f"input.positive requires a label with 2 classes, but it has {len(classes):,}: {format_names(classes)}. "
            "Remove input.positive, or select two classes with input.where."
        )
    label = code_names.index(positive) if positive in code_names else next(parse_labels([positive], classes))
    if label not in classes:
        raise DataError(
            f"input.positive is {positive!r}, but the classes are {format_names(classes)}. Set it to one of these "
            "classes."
        )
    return classes.index(label)


def resolve_positive_index(positive_index: int | None, class_weights: np.ndarray) -> int | None:
    """Return the index of the class that roc_auc and average_precision rank, or None unless there are two classes.

    It is `positive_index`, or else the rarer class by `class_weights` (n_classes,), or the second if they are equal.
    """
    if len(class_weights) != 2:
        return None
    return int(class_weights[1] <= class_weights[0]) if positive_index is None else positive_index
