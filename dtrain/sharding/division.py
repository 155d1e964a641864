"""Dividing the weights among the ranks with FSDP2, and giving the user a plain model back afterwards.

Only matrices are divided. Norms, biases and scalars are small, and autocast leaves them in full precision, so they are
replicated as in any other run. All that is outside the blocks belongs to a root that stands around the whole `step`.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain.cluster import gloo
from dtrain.cluster.local import Cluster
from dtrain.cluster.process import memory_kept
from dtrain.cluster.shards import is_sharded
from dtrain.config.config import Config
from dtrain.data import Data
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.model import blocks
from dtrain.model.patching import wrap
from dtrain.sharding import update
from dtrain.sharding.guard import Replaced, guard_dtensors
from dtrain.sharding.lockstep import Lockstep, Root
from dtrain.sharding.removal import Unsharded
from dtrain.state.modules import held_in
from dtrain.storage import serialization
from dtrain.storage.module_state import plain_state
from dtrain.utils import private, seeding

# glibc's heap reuses the room of whole weights so badly that it would grow by several models, so it gets small things.
KEPT_IN_BUILDING, KEPT_IN_STEPS = 1 << 18, 8 << 20
_REFUSED = {
    "precision": ("fp16", "each rank's loss scale would follow its own shards. Use bf16"),
    "fp16_allreduce": (True, "FSDP exchanges the gradients itself"),
    "compile": (True, "the blocks are gathered between the compiled parts"),
}


def applies(config: Config, cluster: Cluster) -> bool:
    """With one rank there is nothing to divide. Raises ConfigError for what cannot be combined with it."""
    if not config.builtin("shard") or cluster.size == 1:
        return False
    if cluster.name != "torch.distributed":
        raise config.mistake("shard", "Horovod cannot shard. Launch with torchrun or srun, or set shard = false")
    for key, (value, why) in _REFUSED.items():
        if config.ctx[key] == value:
            raise config.mistake(key, f"it cannot be combined with shard: {why}")
    return True


class Sharding:
    """Owns the sharded parameters, and the originals that they stand in for until `undo` closes.

    `fill` gives memory to a part that is on `meta`, just before it is divided.
    """

    def __init__(
        self, estimator: Estimator, config: Config, cluster: Cluster, fill: Callable[[nn.Module], None], undo: ExitStack
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy

        self._estimator, self._cluster, self._fill, self._undo = estimator, cluster, fill, undo
        if any(map(nn.parameter.is_lazy, estimator.named_parameters().values())):
            raise ConfigError("Lazy layers cannot be combined with shard. Give them their sizes.")
        if any(map(is_sharded, estimator.named_parameters().values())):
            raise ConfigError("The model is sharded already, by its own code or a run that failed. Give a plain one.")
        modules = {name: m for name, m in estimator.modules().items() if not isinstance(m, nn.ParameterList)}
        self.blocks = blocks.find(modules, config.builtin("shard_blocks"))
        self._root, self._mesh = Root(*modules.values()), init_device_mesh(estimator.device.type, (cluster.size,))
        self._held = set(_held_in_attributes([estimator, *self._root.modules()]))
        devices = [param.device for param in self._root.parameters()]
        self._from_meta = any(device.type == "meta" for device in devices)
        self._home = seeding.CPU if self._from_meta else devices[0]
        self._originals: dict[Tensor, Tensor] = {}  # by sharded parameter
        self._optimizers: list[Optimizer] = []
        self._final: Mapping[Tensor, Tensor] = {}
        before = list(map(Unsharded, self._root.modules()))

        # Under autocast a block's matrices are gathered in 16 bits, or their casts would add up to a whole model.
        half = config.ctx.precision == "bf16" and all(p.dtype != torch.float64 for p in self._root.parameters())
        autocast = partial(torch.autocast, estimator.device.type, torch.bfloat16, half)
        gathered, reduced = (torch.bfloat16, torch.float32) if half else (None, None)
        policy = MixedPrecisionPolicy(gathered, reduced, cast_forward_inputs=False)
        for block in self.blocks.values():
            self._divide(block, policy)
        self._divide(self._root, MixedPrecisionPolicy())
        with ExitStack() as patches:
            self.lockstep = Lockstep(estimator, self._root, self.blocks, cluster, autocast, patches)
            added = [layer.added() for layer in before]
            undo.push(partial(self._dissolve, added))
            guard_dtensors(patches)
            undo.enter_context(patches.pop_all())

    def _divide(self, part: nn.Module, policy: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        self._fill(part)
        own = {name: param for name, param in part.named_parameters() if not is_sharded(param)}
        kept = {p for layer in part.modules() if _keeps_its_weights(layer) for p in layer.parameters()} | self._held
        kept |= {param for param in own.values() if not _is_plain_matrix(param)}
        divided = {name: param for name, param in own.items() if param not in kept}
        for param in own.values():
            param.data = param.data.to(self._estimator.device)
        for param in divided.values():
            param.data = param.data.contiguous()
            self._cluster.copy_from_chief([param])
        kind = type(part)
        unit: Any = fully_shard(part, mesh=self._mesh, mp_policy=policy, ignored_params=kept)
        unit.set_gradient_divide_factor(1)  # each pass is weighted by its count already
        unit.set_force_sum_reduction_for_comms(True)
        if self._mesh.device_type == "cpu":
            unit.set_custom_all_gather(gloo.AllGather())
            unit.set_custom_reduce_scatter(gloo.ReduceScatter())
        type(unit).__name__ = kind.__name__  # by which the run knows its model again
        for name, param in divided.items():
            self._originals[sharded := part.get_parameter(name)] = param
            vars(sharded).update(vars(param))  # tags, by which an optimizer's groups may be chosen
            param.data, param.__class__ = param.new_empty(0), Replaced

    def take_over(self, optimizer: Optimizer) -> None:
        """It may have been made, and used, before the model was sharded."""
        update.prepare(optimizer)
        self._optimizers.append(optimizer)
        update.repoint(optimizer, {original: param for param, original in self._originals.items()})

    def finish_building(self) -> None:
        """Call once any scheduler has been made, which wraps an optimizer's `step` too."""
        self._undo.enter_context(memory_kept(self._estimator.device, KEPT_IN_STEPS))
        for optimizer in self._optimizers:
            wrap(optimizer, "step", partial(update.mixed_step, optimizer), self._undo)

    def end_with(self, model_file: Path) -> None:
        """The model that is given back maps this file's weights, which takes no memory."""
        saved = serialization.read(model_file, mmap=True, verify=False)["model_state_dict"]
        self._final = {own: saved[key] for key, own in plain_state(self._estimator.model).items() if is_sharded(own)}

    @torch.no_grad()
    def _dissolve(self, added: Iterable[Callable[[], None]], failure: Any, *_: Any) -> None:
        """It takes all ranks, so of the failures only a refusal that they all have met leads to it."""
        if failure and not (issubclass(failure, ConfigError) and self._cluster.meet("dissolve")):
            return
        plain = {param: self._plain(param) for param in self._originals}
        for remove in added:
            remove()
        for table in map(private.parameter_table, self._root.modules()):
            table.update({key: plain[param] for key, param in table.items() if param in plain})
        if not any(param.is_meta for param in plain.values()):
            self._root.to(self._home)
        for optimizer in self._optimizers:
            optimizer.state.clear()
            update.repoint(optimizer, plain)

    def _plain(self, param: Any) -> Any:
        """A model that was built on `meta` may fit nowhere, so it is not gathered."""
        if self._from_meta and param not in self._final:
            return nn.Parameter(torch.empty(param.shape, dtype=param.dtype, device="meta"), param.requires_grad)
        (original := self._originals[param]).__class__ = nn.Parameter
        original.data = (self._final[param] if param in self._final else param.full_tensor()).to(self._home)
        return original.requires_grad_(param.requires_grad)


def _keeps_its_weights(layer: nn.Module) -> bool:
    """cuDNN moves a recurrent layer's into its own buffer. A table may be sparse, or edit the rows that it reads."""
    is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    return isinstance(layer, nn.RNNBase) or (is_table and bool(layer.sparse or layer.max_norm))


def _is_plain_matrix(param: Tensor) -> bool:
    is_matrix = type(param) is nn.Parameter and param.ndim > 1 and param.is_floating_point()
    return is_matrix and not private.gradient_hooks(param)


def _held_in_attributes(owners: Iterable[Any]) -> list[nn.Parameter]:
    """Parameters that are also kept in a list or under another name, where FSDP would not replace them."""
    values = [value for owner in owners for key, value in vars(owner).items() if key != private.PARAMETER_TABLE]
    return list(held_in(values, (Estimator, Data)).instances(nn.Parameter))
