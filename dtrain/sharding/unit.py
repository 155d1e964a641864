"""An FSDP unit, whose weights are gathered at once: a block, or the root."""

from typing import Any, NamedTuple

from torch import Tensor

from dtrain.cluster import shards
from dtrain.errors import ConfigError
from dtrain.sharding.guard import DATA_ASSIGNED_MESSAGE
from dtrain.utils import private


class _ShardViews(NamedTuple):
    """This rank's shards of some parameters, and for each the same rows in the gathered parameter."""

    local: list[Tensor]
    gathered: list[Tensor]


class Unit:
    """A module that FSDP has sharded, and the `full_params` that it gathers the shards into. The root has no name."""

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module = module
        sharded = dict(module.named_parameters())
        module.unshard()
        full = {key: param for key, param in module.named_parameters() if param is not sharded[key]}
        self.full_params = list(full.values())
        self._storage_ids = [private.storage_id(param) for param in self.full_params]
        self._same_dtype = _ShardViews([], [])
        self._downcast = _ShardViews([], [])  # gathered in 16 bits
        for key, param in full.items():
            views = self._same_dtype if param.dtype == sharded[key].dtype else self._downcast
            views.local.append(shards.local(sharded[key]).detach())
            views.gathered.append(shards.local_rows(param.detach(), sharded[key]))
        module.reshard()

    def write_back_edits(self) -> None:
        """Copy to the shards what a forward pass has changed in place, as a constraint or a moving average does."""
        if list(map(private.storage_id, self.full_params)) != self._storage_ids:
            raise ConfigError(DATA_ASSIGNED_MESSAGE)
        if self._same_dtype.local:
            private.foreach("copy_")(self._same_dtype.local, self._same_dtype.gathered)
        local, gathered = self._downcast
        if local:  # copying would round the shards, so only the difference is added
            unedited = [shard.to(rows.dtype) for shard, rows in zip(local, gathered, strict=True)]
            private.foreach("add_")(local, private.foreach("sub")(gathered, unedited))
