"""What one GPU can show of several. Each test starts this file as a program."""

import os
import subprocess
import sys

import pytest
import torch
from support.commands import launcher, start
from support.estimators import Noisy
from support.run_folders import assert_same

import dtrain as dt
from dtrain.cluster.launch import Launch
from dtrain.cluster.reducer import Reducer
from dtrain.cluster.torch import Torch

pytestmark = pytest.mark.gpu


def torchrun(size, *words):
    """The exit status and the output, with every rank shown the first GPU alone."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    job = start(*launcher("torchrun", size)[1:], __file__, *words, env={"CUDA_VISIBLE_DEVICES": first})
    try:
        output = job.communicate(timeout=100)[0]
    except subprocess.TimeoutExpired:
        job.terminate()
        output = job.communicate()[0]
    return job.returncode, output


def test_one_rank_under_torchrun_gives_the_bits_of_a_plain_start():
    status, output = torchrun(1, "--device", "cuda", "--model_dir", "run")
    assert status == 0, output
    assert_same("run", dt.train(Noisy))


def test_two_ranks_on_one_gpu_are_refused():
    status, output = torchrun(2, "--device", "cuda")
    assert status != 0
    assert "Ranks 0 and 1 would share one GPU" in output


def test_gradients_go_through_nccl_without_a_wait_for_the_device():
    status, output = torchrun(1, "exchange")
    assert status == 0, output


def exchange():
    torch.cuda.set_device(0)
    cluster, model = Torch(Launch("torchrun", 0, 1), 60), torch.nn.Linear(6, 3).cuda()
    cluster.copy_from_chief(params := list(model.parameters()))
    inputs, counts = torch.ones(5, 6).cuda(), [5, torch.tensor(5.0).cuda()]
    for half in (False, True):
        reducer = Reducer(cluster, params, half)
        for count in counts:
            model.zero_grad()
            torch.cuda.set_sync_debug_mode("error")
            reducer.prepare_for_backward()
            model(inputs).sum().backward()
            total = reducer.finish(count)
            torch.cuda.set_sync_debug_mode("default")
            assert total == 5
            assert all((param.grad == 5).all() for param in params)
        reducer.close()


if __name__ == "__main__":
    exchange() if sys.argv[1] == "exchange" else dt.main(Noisy)
