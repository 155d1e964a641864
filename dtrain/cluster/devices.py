"""Choosing the device that a rank trains on."""

import torch

from dtrain.cluster.local import Cluster
from dtrain.config.opt import Opt
from dtrain.errors import ConfigError


def choose_device(ctx: Opt, local_rank: int, size: int) -> torch.device:
    """The device of one of `size` ranks. Raises ConfigError if the setting `device` names one that is not there.

    A host's ranks take its GPUs in order, from `gpu0` or from the index in `device`. The count wraps around the GPUs
    that a rank sees, since a launcher or a wrapper may show each rank only its own.
    """
    gpu_count = torch.cuda.device_count() if ctx.device != "cpu" and torch.cuda.is_available() else 0
    can_use_mps = torch.backends.mps.is_available() and size == 1
    if ctx.device != "auto":
        name = ctx.device
    elif gpu_count:
        name = "cuda"
    elif can_use_mps:
        name = "mps"
    else:
        name = "cpu"

    if name == "mps" and not can_use_mps:
        raise ConfigError("device = mps: it needs an Apple GPU and a single process. Choose cpu or auto.")
    if not name.startswith("cuda"):
        return torch.device(name)
    first_gpu = int(name.partition(":")[2] or ctx.gpu0)
    if first_gpu >= gpu_count:
        raise ConfigError(
            f"device = {ctx.device}: this process needs GPU {first_gpu}, and torch sees {gpu_count}. Try device = cpu."
        )
    return torch.device("cuda", first_gpu + local_rank % (gpu_count - first_gpu))


def refuse_shared_gpu(device: torch.device, cluster: Cluster) -> None:
    """Raise ConfigError if two ranks have the same GPU, which NCCL does not allow.

    GPUs are compared by UUID, as each rank may number them differently.
    """
    local_uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    uuids = cluster.all_gather(local_uuid)
    for rank, uuid in enumerate(uuids):
        first_user = uuids.index(uuid)
        if uuid and first_user < rank:
            raise ConfigError(
                f"Ranks {first_user} and {rank} would share one GPU ({uuid}). Start one rank for each GPU, show"
                " each rank its own, or set device = cpu."
            )
