"""Detecting copies between the host and a device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain.utils import nests


class Crossings(TorchDispatchMode):
    """Notes the operations that take a value from the host to the device, or back."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        places = {tensor.device.type for tensor in nests.tensors([args, result])}
        if len(places) > 1 or func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default):
            self.seen.append(func)
        return result
