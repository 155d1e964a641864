"""Which device a rank trains on."""

import torch

from dtrain.cluster.local import Cluster
from dtrain.config.opt import Opt
from dtrain.errors import ConfigError


def choose_device(ctx: Opt, local_rank: int, size: int) -> torch.device:
    """A host's ranks take its GPUs in order, from `gpu0` or from the index in `device`.

    They count round the GPUs that they see, since a launcher or a wrapper may show each only its own.
    """
    gpus = torch.cuda.device_count() if ctx.device != "cpu" and torch.cuda.is_available() else 0
    mps = torch.backends.mps.is_available() and size == 1
    name = ctx.device if ctx.device != "auto" else "cuda" if gpus else "mps" if mps else "cpu"
    if name == "mps" and not mps:
        raise ConfigError("device = mps: it needs an Apple GPU and a single process. Choose cpu or auto.")
    if not name.startswith("cuda"):
        return torch.device(name)
    first = int(name.partition(":")[2] or ctx.gpu0)
    if first >= gpus:
        raise ConfigError(
            f"device = {ctx.device}: this process needs GPU {first}, and torch sees {gpus}. Try device = cpu."
        )
    return torch.device("cuda", first + local_rank % (gpus - first))


def refuse_shared_gpu(device: torch.device, cluster: Cluster) -> None:
    """NCCL cannot join two ranks on one GPU. Only the UUID tells, as each rank may number the GPUs in its own way."""
    uuids = cluster.exchange(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
    for rank, uuid in enumerate(uuids):
        if uuid and uuids.index(uuid) < rank:
            raise ConfigError(
                f"Ranks {uuids.index(uuid)} and {rank} would share one GPU ({uuid}). Start one rank for each GPU, show"
                " each rank its own, or set device = cpu."
            )
