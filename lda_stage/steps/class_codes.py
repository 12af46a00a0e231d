"""The conversion of a model to the Hugging Face class codes of another fit, to compare them by class name."""

from dataclasses import replace

import pyarrow as pa

from lda_stage.arrow.class_labels import ClassNames, build_code_map, merge_class_names
from lda_stage.features.categorical import CategoricalFeature
from lda_stage.model import Model


def recode_model(model: Model, class_names: ClassNames) -> Model:
    """Return `model` with the codes of `class_names` as its labels and categories, or `model` itself if they agree.

    The result is only for comparison: its labels are not sorted, and its `model_id` differs.
    """
    code_maps = {}
    for name, stored_names in model.class_names.items():
        if code_map := build_code_map(stored_names, merge_class_names([class_names.get(name, ()), stored_names])):
            code_maps[name] = dict(enumerate(code_map))
    if not code_maps:
        return model

    def recode_column(column: CategoricalFeature) -> CategoricalFeature:
        new_values = {str(old_code): str(new_code) for old_code, new_code in code_maps.get(column.name, {}).items()}
        values = tuple(value and new_values.get(value, value) for value in column.values)
        return replace(column, values=values)

    basis = model.basis and replace(model.basis, categorical=tuple(map(recode_column, model.basis.categorical)))
    labels = model.labels
    if label_map := code_maps.get(model.label):
        labels = pa.array([label_map.get(label, label) for label in labels.to_pylist()], labels.type)
    return replace(model, labels=labels, categorical=tuple(map(recode_column, model.categorical)), basis=basis)
