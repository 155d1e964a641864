"""Sharded ranks need no shared disk, and wait for a slow one."""

import json
import subprocess

import pytest
from support.commands import launcher
from support.estimators import Plain
from support.repository import ROOT
from support.run_folders import assert_same, weights

import dtrain as dt
from dtrain.remote.manifest import OBJECTS, read_newest, stored_parts
from dtrain.remote.store import Store

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    scenarios = [ROOT / "tests/support/scenarios/remote.py", "resumed", "steered", "frozen", "cut_off", "slow_disk"]
    done = subprocess.run(
        [*launcher("torchrun", 2), *scenarios], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-9000:]
    return folder


def returned(folder, name):
    return [json.loads((folder / f"{name}.{rank}.json").read_text()) for rank in (0, 1)]


def test_each_rank_sends_and_fetches_its_own_shards_and_resumes_to_the_same_bits(folder):
    for rank, (is_same, sent_bytes, fetched) in enumerate(returned(folder, "resumed")):
        assert is_same and sent_bytes
        assert fetched == [f"__{rank}_0.distcp"]


@pytest.mark.parametrize("name", ["steered", "frozen"])
def test_it_equals_the_run_on_a_shared_disk(folder, name):
    assert returned(folder, name) == [True, True]


@pytest.mark.parametrize("name", ["resumed", "steered", "frozen", "cut_off"])
def test_the_store_has_just_the_objects_that_the_manifest_names(folder, name):
    store = Store(f"file://{folder}/store/{name}")
    named = {part.key for part in stored_parts(read_newest(store).files)}
    assert {f"{OBJECTS}/{key}" for key in store.names(OBJECTS)} == named


def test_a_checkpoint_counts_only_once_every_ranks_shards_have_arrived_and_none_pile_up(folder):
    _, (stored_meanwhile, parcels_held, stored_at_end) = returned(folder, "cut_off")
    assert (stored_meanwhile, stored_at_end) == ("", "step-00000024")
    assert 0 < parcels_held <= 9  # three each of the kept, the wanted and the newest checkpoint, of eleven


def test_ranks_that_nproc_starts_take_a_url(machine, tmp_path):
    result = dt.train(Plain, model_dir=f"file://{tmp_path}/store", nproc=2, shard=True)
    machine("second")
    assert_same(dt.read_weights(dt.find_checkpoint(f"file://{tmp_path}/store", "latest")), weights(result))


def test_disk_work_never_counts_as_a_lost_rank(folder):
    assert returned(folder, "slow_disk") == [
        ["finished", ["write", "write_consolidated"]],
        ["finished", ["_checksum", "write_data"]],
    ]
