import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedloc.errors import ProtocolError
from fedloc.federation import codec
from fedloc.federation.coverage import decode_coverage, encode_coverage

VALUES = np.random.default_rng(0).laplace(0, 0.01, 50_000).astype(np.float32)


@pytest.fixture(scope="module")
def codes_by_budget():
    return {
        budget_bytes: codec.encode(VALUES, budget_bytes)
        for budget_bytes in (200, 1000, 4000, 20_000, 60_000)
    }


def test_code_fills_budget(codes_by_budget):
    for budget_bytes, code in codes_by_budget.items():
        assert 0.96 * budget_bytes <= len(code) <= budget_bytes


def test_error_falls_with_budget(codes_by_budget):
    errors = [
        np.linalg.norm(codec.decode(code, len(VALUES)) - VALUES)
        for code in codes_by_budget.values()
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.02 * np.linalg.norm(VALUES)


def test_large_budget_is_lossless():
    assert np.array_equal(codec.decode(codec.encode(VALUES, 10**6), len(VALUES)), VALUES)


def test_equal_values_fill_budget():
    assert len(codec.encode(np.full(50_000, 0.5, np.float32), 1000)) > 900


@given(
    arrays(np.float32, st.integers(0, 400), elements=st.floats(-100, 100, width=32)),
    st.integers(0, 2000),
)
def test_code_fits_with_bounded_error(values, budget_bytes):
    code = codec.encode(values, budget_bytes)
    assert len(code) <= budget_bytes
    assert (
        np.linalg.norm(codec.decode(code, len(values)) - values)
        <= np.linalg.norm(values) * 1.001 + 1e-9
    )


@given(st.integers(0, 299), st.binary(min_size=1, max_size=6), st.integers(1, 300))
def test_corrupt_code_is_finite_or_rejected(offset, noise, length):
    code = codec.encode(VALUES[:2000], 300)
    with contextlib.suppress(ProtocolError):
        assert np.isfinite(
            codec.decode((code[:offset] + noise + code[offset + len(noise) :])[:length], 2000)
        ).all()


def test_nan_is_rejected():
    with pytest.raises(ProtocolError, match="finite"):
        codec.decode(b"\0" + np.array([1, np.nan], "<f4").tobytes(), 2)


@pytest.fixture
def coverage():
    counts = np.concatenate([[64], 2.0 ** np.random.default_rng(0).uniform(-2, 6, 999)])
    counts[1::3] = 0
    return counts


def test_fine_coverage_is_within_half_octave(coverage):
    fine = decode_coverage(encode_coverage(coverage, 1000), 64, 1000)
    assert np.all((fine <= coverage * 1.42) & (fine >= coverage / 1.42))


def test_coarse_coverage_preserves_zeros(coverage):
    coarse = encode_coverage(coverage, 100)
    assert 0 < len(coarse) <= 100
    assert np.array_equal(decode_coverage(coarse, 64, 1000) > 0, coverage > 0)


def test_sparse_indexes_match_sent_groups(model):
    metadata = model.metadata
    rng = np.random.default_rng(0)
    for fraction in (0, 0.02, 0.5, 1):
        group_mask = rng.random(metadata.group_offsets["end"]) < fraction
        weight_indexes = metadata.get_weight_indexes(group_mask)
        sample = np.flatnonzero(rng.random(len(weight_indexes)) < 0.3)
        assert metadata.count_weights(group_mask) == len(weight_indexes)
        assert np.array_equal(
            metadata.select_weight_indexes(group_mask, sample), weight_indexes[sample]
        )
