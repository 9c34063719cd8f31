"""Pairs keep their codes when a table switches between a matrix and a hash table."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from errfold.grouping import pair_table
from errfold.runtime.options import override_options

CARDINALITIES = st.sampled_from([1, 3, 8, 30, 1000])


@given(
    st.lists(
        st.tuples(CARDINALITIES, CARDINALITIES, st.integers(1, 400), st.booleans()), max_size=8
    )
)
def test_pairs_are_encoded_in_first_seen_order(calls):
    rng, table, expected = np.random.default_rng(0), pair_table.PairTable(), {}
    for left_cardinality, right_cardinality, size, is_pickled in calls:
        left_codes = rng.integers(0, left_cardinality, size, np.int32)
        right_codes = rng.integers(0, right_cardinality, size, np.int32)
        pairs = [*zip(left_codes.tolist(), right_codes.tolist(), strict=True)]
        with override_options(min_pair_matrix_rows=20):
            table.encode(left_codes, right_codes)
        assert left_codes.tolist() == [
            expected.setdefault(pair, len(expected) + 1) for pair in pairs
        ]
        table = pickle.loads(pickle.dumps(table)) if is_pickled else table
        assert [divmod(key, 2**32) for key in table.keys.tolist()] == [*expected]
        assert len(table) == len(expected)
