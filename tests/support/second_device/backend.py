"""The module `torch.sim`, with what torch asks of any device's."""

import sys
from contextlib import nullcontext

import torch

from support.second_device import build_folder

CAPACITY = 8 << 30

Stream = torch.Stream


def register():
    torch.ops.load_library(build_folder() / "sim.so")
    torch.ops.sim.set_capacity(CAPACITY)
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def device(_):
    return nullcontext()


def synchronize(device=None):
    torch.accelerator.synchronize(device)


def mem_get_info(device=None):
    return torch.accelerator.get_memory_info(device)


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def manual_seed(seed):
    torch.ops.sim.manual_seed(seed % 2**63)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return torch.ops.sim.get_rng_state()


def set_rng_state(state, device=None):
    torch.ops.sim.set_rng_state(state)
