"""Passes of like length for a rank that reads only its own samples."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain.data.order import RankShare
from dtrain.data.reading.lengths import own_passes_by_length

pytestmark = pytest.mark.quick


@given(st.lists(st.integers(0, 300), min_size=1, max_size=70), st.integers(2, 4), st.integers(1, 5), st.booleans())
def test_every_rank_makes_as_many_passes_and_each_has_its_samples_once(lengths, ranks, passes, on_cpu):
    counts = set()
    for rank in range(ranks):
        share = RankShare(len(lengths), rank, ranks, passes, on_cpu)
        own = [length for start, end in share.pass_ranges(len(lengths)) for length in lengths[start:end]]
        groups = own_passes_by_length(own, len(lengths), share)
        assert [own[position] for group in groups for position in group] == sorted(own, reverse=True)
        assert all(len(group) >= (2 if len(lengths) >= 2 * ranks * passes else 1) for group in groups)
        counts.add(len(groups))
    if len(lengths) >= ranks * passes:
        assert len(counts) == 1 and min(counts) >= passes
