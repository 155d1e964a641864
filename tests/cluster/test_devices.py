"""What a CPU can show of devices and their switches. The rest is in tests/gpu."""

from types import SimpleNamespace

import pytest
import torch
from support.device_crossings import Crossings
from support.estimators import Plain
from support.run_folders import assert_same
from torch._subclasses import FakeTensorMode

import dtrain as dt
from dtrain.cluster import process
from dtrain.cluster.devices import choose_device, refuse_shared_gpu
from dtrain.cluster.local import Cluster
from dtrain.cluster.reducer import Reducer

pytestmark = pytest.mark.quick


def pretend_to_have(monkeypatch, kind, count=1):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: kind and torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)


@pytest.mark.parametrize(
    ("kind", "setting", "ranks", "expected"),
    [
        ("xpu", "auto", 1, "xpu:0"),
        ("xpu", "XPU:1", 1, "xpu:1"),
        ("xpu", "cpu", 1, "cpu"),
        ("mps", "auto", 1, "mps:0"),
        ("mps", "auto", 2, "cpu"),
        (None, "auto", 1, "cpu"),
    ],
)
def test_any_accelerator_of_torch_is_taken(monkeypatch, kind, setting, ranks, expected):
    pretend_to_have(monkeypatch, kind, 2)
    assert choose_device(dt.Trainer(Plain, device=setting).ctx, 0, ranks) == torch.device(expected)


@pytest.mark.parametrize(
    ("kind", "setting", "advice"),
    [("xpu", "cuda", "auto, cpu or xpu"), (None, "gpu", "auto or cpu"), ("xpu", "xpu:1", "needs GPU 1")],
)
def test_a_device_that_is_not_there_is_refused(monkeypatch, kind, setting, advice):
    pretend_to_have(monkeypatch, kind)
    with pytest.raises(dt.ConfigError, match=advice):
        choose_device(dt.Trainer(Plain, device=setting).ctx, 0, 1)


@pytest.mark.parametrize(
    ("seen", "settings", "expected"),
    [
        (4, {}, [0, 1, 2, 3]),
        (1, {}, [0, 0, 0, 0]),  # --gpus-per-task, --ntasks-per-gpu, or a wrapper that sets CUDA_VISIBLE_DEVICES
        (2, {}, [0, 1, 0, 1]),  # --gpu-bind=closest
        (8, {"gpu0": 4}, [4, 5, 6, 7]),
        (8, {"device": "cuda:2"}, [2, 3, 4, 5]),
    ],
)
def test_a_hosts_ranks_take_the_gpus_that_they_see_in_turn(monkeypatch, seen, settings, expected):
    pretend_to_have(monkeypatch, "cuda", seen)
    ctx = dt.Trainer(Plain, **{"device": "auto"} | settings).ctx
    assert [choose_device(ctx, rank, 4) for rank in range(4)] == [torch.device("cuda", i) for i in expected]


def test_two_ranks_on_one_gpu_are_refused(monkeypatch):
    def join(*others):
        cluster = SimpleNamespace(all_gather=lambda own: [own, *others])
        refuse_shared_gpu(torch.device("cuda", 0), cluster)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    join("b", "c")
    with pytest.raises(dt.ConfigError, match="Ranks 0 and 2 would share one GPU"):
        join("b", "a")


def switches():
    """The getters of the old switches raise if the new ones disagree."""
    backends = torch.backends
    return backends.cuda.matmul.allow_tf32, backends.cuda.matmul.fp32_precision, backends.cudnn.benchmark


@pytest.fixture(params=[False, True])
def own(request):
    """Whether the user has turned both on."""
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.benchmark = request.param
    yield request.param
    matmul.allow_tf32 = torch.backends.cudnn.benchmark = False
    matmul.fp32_precision = "none"


def test_tf32_lasts_for_the_run_and_fp32_leaves_the_users_switches_alone(own):
    before = switches()
    with process.cuda_flags("fp32"):
        assert switches() == before
    with process.cuda_flags("tf32"):
        assert switches() == (True, "tf32", own)
    assert switches() == before


def test_without_tf32_the_old_switches_can_be_used_and_all_come_back(own):
    cudnn = torch.backends.cudnn

    def all_switches():
        return *switches(), cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision

    before = all_switches()
    with process.without_tf32():
        with cudnn.flags(enabled=False):
            pass
        assert not {True, "tf32"} & {*switches()[:2], *all_switches()[3:]}
    assert all_switches() == before


def test_tf32_is_fp32_on_a_cpu():
    assert_same(dt.train(Plain, precision="tf32", max_ep=1), dt.train(Plain, max_ep=1))


@pytest.mark.cpu  # beside another accelerator, torch cannot fake CUDA
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_the_gradient_exchange_copies_nothing_between_host_and_device(half, on_device):
    with FakeTensorMode():
        param = torch.empty(3, 6, device="cuda", requires_grad=True)
        reducer, count = Reducer(Cluster(), [param], half), torch.ones((), device="cuda") if on_device else 5
        param.grad, loss = torch.ones_like(param), torch.ones((), device="cuda")
        with Crossings() as crossings:
            assert all(total.is_cuda for total in reducer.finish(count, loss))
    assert not crossings.seen
