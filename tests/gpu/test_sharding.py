"""FSDP2 on CUDA, over NCCL. One GPU is one rank, which is made to shard all the same."""

import pytest
import torch.distributed as dist
from support.hooks import hooked, stop_at
from support.run_folders import assert_same

import dtrain as dt
from dtrain import sharding

pytestmark = pytest.mark.gpu
pytest.importorskip("torchmetrics")

from support.scenarios.sharded import EQUAL, NOISY  # noqa: E402
from support.tiny_gpt import Text  # noqa: E402


@pytest.fixture(autouse=True)
def sharded_on_one_gpu(tmp_path, monkeypatch):
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    monkeypatch.setattr(sharding, "is_enabled", lambda config, cluster: config.ctx.shard)
    with dt.ctx(device="cuda"):
        yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["text", "on_meta", "recomputed", "in_place", "routed", "taught", "auxiliary"])
def test_it_gives_the_weights_of_an_unsharded_run(name):
    estimator, settings = EQUAL[name]
    sharded = dt.train(estimator, **settings, shard=True)
    assert "sharded in" in (sharded.run_dir / "log.txt").read_text()
    assert_same(sharded, dt.train(estimator, **settings), 1e-9)


def test_in_bf16_a_resume_has_the_same_bits_and_goes_on_unsharded_on_a_cpu():
    with dt.ctx(**NOISY, shard=True, deterministic=True):
        dt.train(hooked(Text, stop_at(3)), model_dir="run")
        assert_same(dt.train(Text, model_dir="run"), dt.train(Text))
    assert dt.train(Text, model_dir="run", shard=False, device="cpu", max_ep=4).step == 8
