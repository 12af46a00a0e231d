"""The input columns and the basis as model.json stores them, with explicitly declared serialized names."""

from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct, field

from lda_stage.arrow.types import CategoryType
from lda_stage.features.basis import Basis, BasisKind
from lda_stage.features.schema import FeatureSchema


class StoredSourceColumn(Struct):
    name: str
    type_alias: str = field(name="type")
    time_zone: str | None = None
    is_partition_key: bool = False
    inferred_sql_type: str | None = None
    path: tuple[str, ...] = ()


class StoredDerivation(Struct):
    sql: str
    sources: tuple[StoredSourceColumn, ...]


class StoredNumericFeature(Struct):
    name: str
    length: int | None = None
    path: tuple[str, ...] = ()
    is_bool: bool = False
    selected_indices: tuple[int, ...] | None = field(default=None, name="chosen")
    derivation: StoredDerivation | None = None


class StoredCategoricalFeature(Struct):
    name: str
    value_type: CategoryType = field(name="kind")
    path: tuple[str, ...] = ()
    values: tuple[str | None, ...] = ()
    has_infrequent: bool = field(default=False, name="has_rest")
    is_bytes: bool = False
    selected_indices: tuple[int, ...] | None = field(default=None, name="chosen")
    is_partition_key: bool = False
    derivation: StoredDerivation | None = None


class StoredFeatureSchema(Struct):
    features: tuple[StoredNumericFeature, ...]
    categorical: tuple[StoredCategoricalFeature, ...] = ()


class StoredArray(Struct):
    dtype: Literal["float64", "int64"]
    shape: tuple[int, ...]
    values: list[float | int]  # in row-major order


class StoredBasis(Struct):
    kind: BasisKind
    fill_values: StoredArray
    linear_features: StoredArray
    ramp_features: StoredArray
    ramp_lower: StoredArray
    ramp_upper: StoredArray
    missing_features: StoredArray
    coordinate_weights: StoredArray
    categorical: tuple[StoredCategoricalFeature, ...]
    coordinate_lookups: tuple[StoredArray, ...]
    centers: StoredArray
    precisions: StoredArray
    penalties: StoredArray
    temperatures: StoredArray


def encode_basis(basis: Basis) -> StoredBasis:
    def encode_array(array: np.ndarray) -> dict[str, Any]:
        return {"dtype": array.dtype.name, "shape": array.shape, "values": array.ravel().tolist()}

    categorical_columns = encode_feature_schema(FeatureSchema((), basis.categorical)).categorical
    document = msgspec.to_builtins(replace(basis, categorical=()), enc_hook=encode_array)
    return msgspec.convert(document | {"categorical": categorical_columns}, StoredBasis)


def decode_basis(document: dict[str, Any]) -> Basis:
    def decode_array(_: type, array: StoredArray) -> np.ndarray:
        return np.array(array.values, array.dtype).reshape(array.shape)

    return msgspec.convert(msgspec.convert(document, StoredBasis), Basis, from_attributes=True, dec_hook=decode_array)


def encode_feature_schema(feature_schema: FeatureSchema) -> StoredFeatureSchema:
    return msgspec.convert(feature_schema, StoredFeatureSchema, from_attributes=True)


def decode_feature_schema(document: dict[str, Any]) -> FeatureSchema:
    stored_schema = msgspec.convert(document, StoredFeatureSchema)
    return msgspec.convert(stored_schema, FeatureSchema, from_attributes=True)
