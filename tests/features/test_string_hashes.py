"""String ids hash by the documented formula, regardless of their number and length."""

import numpy as np
import pyarrow as pa
import pytest

from lda_stage.features.hashing import hash_ids


def compute_polynomial_hash(value):
    polynomial_hash = len(value)
    for byte in value:
        polynomial_hash = (polynomial_hash * 0x100000001B3 + byte) % 2**64
    return polynomial_hash


@pytest.mark.parametrize("short_value_count", [0, 3, 500])
def test_long_and_short_strings_match_documented_formula(short_value_count):
    generator = np.random.default_rng(0)
    lengths = [50_000, 0, 1, 777, *generator.integers(0, 20, short_value_count)]
    values = [generator.bytes(length) for length in lengths]
    integer_ids = pa.array(map(compute_polynomial_hash, values), pa.uint64())
    actual_hashes = hash_ids(pa.array([b"sliced off", *values])[1:], pa.binary())
    np.testing.assert_array_equal(actual_hashes, hash_ids(integer_ids, pa.uint64()))
