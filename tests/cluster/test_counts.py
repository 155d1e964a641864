"""What a rank decodes, sends and holds, as benchmarks/ranks.py counts it in one job."""

import pytest

from benchmarks import ranks

pytestmark = pytest.mark.slow
SIZE = 4


@pytest.fixture(scope="module")
def counts():
    return ranks.run_job(SIZE)


@pytest.mark.parametrize("source", [source for source in ranks.SOURCES if "iterator" not in source])
def test_a_rank_decodes_only_its_share(counts, source):
    assert [own[f"decoded in a step, of {source}"] for own in counts] == [ranks.BATCH // SIZE] * SIZE


@pytest.mark.parametrize("start", ["resume", "init_from"])
def test_a_start_holds_one_copy_of_the_file_beside_the_model_and_lets_it_go(counts, start):
    for own in counts:
        assert 1 < own[f"{start}: peak held"] / ranks.FROZEN_BYTES < 2.3
        assert 1 < own[f"{start}: held afterwards"] / ranks.FROZEN_BYTES < 1.1


def test_a_steady_step_asks_the_other_ranks_nothing_for_each_block(counts):
    assert {(own["step: host all-gathers"], own["sharded step: host all-gathers"]) for own in counts} == {(0, 3)}


def test_only_the_chief_receives_the_ranks_states(counts):
    chief, *others = counts
    assert all(chief["save: received"] - own["save: received"] > (SIZE - 1) * 5000 for own in others)  # torch's RNG
