"""What FSDP gathers at once: a block, or the root."""

from typing import Any

from torch import Tensor

from dtrain.cluster import shards
from dtrain.errors import ConfigError
from dtrain.sharding.guard import ASSIGNED
from dtrain.utils import private


class Unit:
    """Knows its sharded parameters, and the `wholes` that FSDP gathers them into."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module, sharded = name, module, dict(module.named_parameters())
        module.unshard()
        whole = {key: param for key, param in module.named_parameters() if param is not sharded[key]}
        self.wholes = list(whole.values())
        self._storages = [private.storage_id(param) for param in self.wholes]
        self._exact: tuple[list[Tensor], list[Tensor]] = [], []  # shards, and their rows in the wholes
        self._rounded: tuple[list[Tensor], list[Tensor]] = [], []
        for key, param in whole.items():
            own, rows = self._exact if param.dtype == sharded[key].dtype else self._rounded
            own.append(shards.local(sharded[key]).detach())
            rows.append(shards.own_rows(param.detach(), sharded[key]))
        module.reshard()

    def keep_edits(self) -> None:
        """A forward pass may change the gathered weights in place, as a constraint or a moving average does."""
        if list(map(private.storage_id, self.wholes)) != self._storages:
            raise ConfigError(ASSIGNED)
        if self._exact[0]:
            private.foreach("copy_")(*self._exact)
        own, rows = self._rounded
        if own:
            changes = private.foreach("sub")(rows, [shard.to(row.dtype) for shard, row in zip(own, rows, strict=True)])
            private.foreach("add_")(own, changes)
