"""What one process can show of sharding: it is made to shard, though it has nothing to divide."""

import pytest
import torch.distributed as dist
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from support.scenarios.sharded import EQUAL, NOISY
from support.tiny_gpt import Text

import dtrain as dt
from dtrain import sharding

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def sharded_on_one_rank(tmp_path, monkeypatch):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    monkeypatch.setattr(sharding, "is_enabled", lambda config, cluster: config.ctx.shard)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["on_meta", "routed", "taught"])
def test_one_sharded_rank_gives_the_weights_of_an_unsharded_run(name):
    estimator, settings = EQUAL[name]
    sharded = dt.train(estimator, **settings, shard=True)
    assert "sharded in" in (sharded.run_dir / "log.txt").read_text()
    assert_same(sharded, dt.train(estimator, **settings), 1e-9)


@pytest.mark.medium
def test_one_sharded_rank_resumes_with_the_same_bits():
    with dt.ctx(**NOISY, shard=True):
        dt.train(hooked(Text, stop_at(3)), model_dir="run")
        assert_same(dt.train(Text, model_dir="run"), dt.train(Text))
