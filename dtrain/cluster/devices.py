"""Choosing the device that a rank trains on, and what its module in torch tells of it."""

import torch

from dtrain.cluster.local import Cluster
from dtrain.config.opt import Opt
from dtrain.errors import ConfigError


def choose_device(ctx: Opt, local_rank: int, size: int) -> torch.device:
    """The device of one of `size` ranks. Raises ConfigError if the setting `device` names one that is not there.

    A host's ranks take its GPUs in order, from `gpu0` or from the index in `device`. The count wraps around the GPUs
    that a rank sees, since a launcher or a wrapper may show each rank only its own.
    """
    kind, _, index = ctx.device.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type == "mps" and size > 1:  # which has no collectives
        if kind == "mps":
            raise ConfigError("device = mps: it needs a single process. Choose cpu or auto.")
        accelerator = None
    if accelerator is None and kind == "auto":
        return torch.device("cpu")
    if accelerator is None or kind not in ("auto", accelerator.type):
        choices = f"auto, cpu or {accelerator.type}" if accelerator else "auto or cpu"
        raise ConfigError(f"device = {ctx.device}: torch sees no such device here. Choose {choices}.")

    first_gpu = int(index or ctx.gpu0)
    gpu_count = torch.accelerator.device_count()
    if first_gpu >= gpu_count:
        raise ConfigError(
            f"device = {ctx.device}: this process needs GPU {first_gpu}, and torch sees {gpu_count}. Try device = cpu."
        )
    return torch.device(accelerator.type, first_gpu + local_rank % (gpu_count - first_gpu))


def device_name(device: torch.device) -> str:
    """The product's name, as in NVIDIA H100, or else the kind of device."""
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type


def free_bytes(device: torch.device) -> int:
    """An accelerator's free memory, or 0 if it does not tell."""
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] if hasattr(module, "mem_get_info") else 0


def has_streams(device: torch.device) -> bool:
    """Whether the device can copy while it computes."""
    return device.type not in ("cpu", "meta") and hasattr(torch.get_device_module(device), "Stream")


def refuse_shared_gpu(device: torch.device, cluster: Cluster) -> None:
    """Raise ConfigError if two ranks have the same GPU, which NCCL does not allow.

    GPUs are compared by UUID, as each rank may number them differently.
    """
    module = torch.get_device_module(device)
    properties = module.get_device_properties(device) if hasattr(module, "get_device_properties") else None
    uuids = cluster.all_gather(str(getattr(properties, "uuid", "")))
    for rank, uuid in enumerate(uuids):
        first_user = uuids.index(uuid)
        if uuid and first_user < rank:
            raise ConfigError(
                f"Ranks {first_user} and {rank} would share one GPU ({uuid}). Start one rank for each GPU, show"
                " each rank its own, or set device = cpu."
            )
