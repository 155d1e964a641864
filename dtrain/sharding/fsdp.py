"""Sharding the weights over the ranks with FSDP2, and giving the user an unsharded model back afterwards.

Only matrices are sharded. Norms, biases and scalars are small, and autocast leaves them in full precision, so they are
replicated as in any other run. All that is outside the blocks belongs to a root that wraps the whole `step`.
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
from dtrain.cluster.process import retain_freed_memory
from dtrain.cluster.shards import is_sharded
from dtrain.config.config import Config
from dtrain.data import Data
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.model import blocks
from dtrain.model.patching import wrap_method
from dtrain.sharding import update
from dtrain.sharding.guard import ReplacedParameter, guard_dtensors
from dtrain.sharding.lockstep import Lockstep, Root
from dtrain.sharding.removal import LayerSnapshot
from dtrain.state.modules import walk_attribute
from dtrain.storage import serialization
from dtrain.storage.module_state import unwrapped_state_dict
from dtrain.utils import private, seeding

# glibc's heap reuses the room of full weights so badly that it would grow by several models. So it gets only
# allocations below these sizes.
MMAP_THRESHOLD_IN_BUILD = 1 << 18
MMAP_THRESHOLD_IN_STEPS = 8 << 20

_INCOMPATIBLE_SETTINGS = {  # the value that is refused, and why
    "precision": ("fp16", "each rank's loss scale would follow its own shards. Use bf16"),
    "fp16_allreduce": (True, "FSDP exchanges the gradients itself"),
    "compile": (True, "the blocks are gathered between the compiled parts"),
}


def is_enabled(config: Config, cluster: Cluster) -> bool:
    """Whether the run shards its model, which takes `shard` and several ranks.

    Raises ConfigError for a back end or a setting that cannot be combined with sharding.
    """
    if not config.builtin("shard") or cluster.size == 1:
        return False
    if cluster.name != "torch.distributed":
        raise config.setting_error("shard", "Horovod cannot shard. Use nproc, torchrun or srun, or set shard = false")
    for key, (value, reason) in _INCOMPATIBLE_SETTINGS.items():
        if config.ctx[key] == value:
            raise config.setting_error(key, f"it cannot be combined with shard: {reason}")
    return True


class Sharding:
    """Shards the estimator's modules in place, and puts their original parameters back when `undo` closes.

    `materialize` gives memory to a module that is on `meta`, just before it is sharded.
    """

    def __init__(
        self,
        estimator: Estimator,
        config: Config,
        cluster: Cluster,
        materialize: Callable[[nn.Module], None],
        undo: ExitStack,
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy

        self._estimator = estimator
        self._cluster = cluster
        self._materialize = materialize
        self._undo = undo
        _check_shardable(estimator)
        modules = {name: m for name, m in estimator.modules().items() if not isinstance(m, nn.ParameterList)}
        self.blocks = blocks.find(modules, config.builtin("shard_blocks"))
        self._root = Root(*modules.values())
        self._mesh = init_device_mesh(estimator.device.type, (cluster.size,))
        self._aliased = set(_aliased_parameters([estimator, *self._root.modules()]))
        devices = [param.device for param in self._root.parameters()]
        self._built_on_meta = any(device.type == "meta" for device in devices)
        self._original_device = seeding.CPU if self._built_on_meta else devices[0]
        self._originals: dict[Tensor, Tensor] = {}  # by sharded parameter
        self._optimizers: list[Optimizer] = []
        self._final_weights: Mapping[Tensor, Tensor] = {}  # by sharded parameter
        snapshots = [LayerSnapshot(layer) for layer in self._root.modules()]

        # Under autocast a block's matrices are gathered in 16 bits, or their casts would add up to a whole model.
        use_bf16 = config.ctx.precision == "bf16" and all(p.dtype != torch.float64 for p in self._root.parameters())
        autocast = partial(torch.autocast, estimator.device.type, torch.bfloat16, use_bf16)
        block_policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if use_bf16 else None,
            reduce_dtype=torch.float32 if use_bf16 else None,
            cast_forward_inputs=False,
        )
        for block in self.blocks.values():
            self._shard(block, block_policy)
        self._shard(self._root, MixedPrecisionPolicy())

        with ExitStack() as patches:  # moved onto `undo` last, so that they come off before the model is unsharded
            self.lockstep = Lockstep(estimator, self._root, self.blocks, cluster, autocast, patches)
            removers = [snapshot.make_remover() for snapshot in snapshots]
            undo.push(partial(self._unshard, removers))
            guard_dtensors(patches)
            undo.enter_context(patches.pop_all())

    def _shard(self, module: nn.Module, policy: Any) -> None:
        """Make a module an FSDP unit, with the chief's values of those of its matrices that are not yet sharded."""
        from torch.distributed.fsdp import fully_shard

        self._materialize(module)
        params = {name: param for name, param in module.named_parameters() if not is_sharded(param)}
        replicated = {p for layer in module.modules() if _needs_full_weights(layer) for p in layer.parameters()}
        replicated |= self._aliased
        replicated |= {param for param in params.values() if not _is_shardable_matrix(param)}
        to_shard = {name: param for name, param in params.items() if param not in replicated}
        for param in params.values():
            param.data = param.data.to(self._estimator.device)
        for param in to_shard.values():
            param.data = param.data.contiguous()
            self._cluster.copy_from_chief([param])

        original_class = type(module)
        unit: Any = fully_shard(module, mesh=self._mesh, mp_policy=policy, ignored_params=replicated)
        unit.set_gradient_divide_factor(1)  # each pass is weighted by its count already
        unit.set_force_sum_reduction_for_comms(True)
        if self._mesh.device_type == "cpu":
            unit.set_custom_all_gather(gloo.AllGather())
            unit.set_custom_reduce_scatter(gloo.ReduceScatter())
        type(unit).__name__ = original_class.__name__  # by which the run recognises its model

        for name, original in to_shard.items():
            sharded = module.get_parameter(name)
            self._originals[sharded] = original
            vars(sharded).update(vars(original))  # tags, by which an optimizer's groups may be chosen
            original.data = original.new_empty(0)
            original.__class__ = ReplacedParameter

    def attach_optimizer(self, optimizer: Optimizer) -> None:
        """Point an optimizer at the sharded parameters. It may have been made, and used, before they were sharded."""
        update.prepare_optimizer(optimizer)
        self._optimizers.append(optimizer)
        update.replace_parameters(optimizer, {original: sharded for sharded, original in self._originals.items()})

    def finish_building(self) -> None:
        """Set up malloc and the optimizers for training.

        Call this once any scheduler has been made, which wraps an optimizer's `step` too.
        """
        self._undo.enter_context(retain_freed_memory(self._estimator.device, MMAP_THRESHOLD_IN_STEPS))
        for optimizer in self._optimizers:
            wrap_method(optimizer, "step", partial(update.step_with_replication, optimizer), self._undo)

    def set_final_weights(self, model_file: Path) -> None:
        """Have the unsharded model take this file's weights at the end. They are mapped, which takes no memory."""
        saved = serialization.read(model_file, mmap=True, verify=False)["model_state_dict"]
        state = unwrapped_state_dict(self._estimator.model)
        self._final_weights = {tensor: saved[key] for key, tensor in state.items() if is_sharded(tensor)}

    @torch.no_grad()
    def _unshard(self, removers: Iterable[Callable[[], None]], error_type: Any, *_: Any) -> None:
        """Take FSDP off the model, and give it and the optimizers full parameters. This is an ExitStack's callback.

        Gathering takes all ranks. So after an error the model stays sharded, unless all have raised a ConfigError.
        """
        if error_type and not (issubclass(error_type, ConfigError) and self._cluster.try_barrier("dissolve")):
            return
        full = {sharded: self._full_parameter(sharded) for sharded in self._originals}
        for remove in removers:
            remove()
        for table in map(private.parameter_table, self._root.modules()):
            table.update({key: full[param] for key, param in table.items() if param in full})
        if not any(param.is_meta for param in full.values()):
            self._root.to(self._original_device)
        for optimizer in self._optimizers:
            optimizer.state.clear()
            update.replace_parameters(optimizer, full)

    def _full_parameter(self, sharded: Any) -> Any:
        """The parameter that replaces a sharded one. A model built on `meta` may fit nowhere, so it is not gathered."""
        is_saved = sharded in self._final_weights
        if self._built_on_meta and not is_saved:
            return nn.Parameter(torch.empty(sharded.shape, dtype=sharded.dtype, device="meta"), sharded.requires_grad)
        original = self._originals[sharded]
        original.__class__ = nn.Parameter
        value = self._final_weights[sharded] if is_saved else sharded.full_tensor()
        original.data = value.to(self._original_device)
        return original.requires_grad_(sharded.requires_grad)


def _check_shardable(estimator: Estimator) -> None:
    params = estimator.named_parameters().values()
    if any(map(nn.parameter.is_lazy, params)):
        raise ConfigError("Lazy layers cannot be combined with shard. Give them their sizes.")
    if any(map(is_sharded, params)):
        raise ConfigError("The model is sharded already, by its own code or a run that failed. Give a plain one.")


def _needs_full_weights(layer: nn.Module) -> bool:
    """Whether the layer's weights must stay replicated.

    cuDNN moves a recurrent layer's into its own buffer. An embedding may be sparse, or edit the rows that it reads.
    """
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.sparse or layer.max_norm):
        return True
    return isinstance(layer, nn.RNNBase)


def _is_shardable_matrix(param: Tensor) -> bool:
    is_matrix = type(param) is nn.Parameter and param.ndim > 1 and param.is_floating_point()
    return is_matrix and not private.gradient_hooks(param)


def _aliased_parameters(owners: Iterable[Any]) -> list[nn.Parameter]:
    """Parameters that are also kept in a list or under another name, where FSDP would not replace them."""
    values = [value for owner in owners for key, value in vars(owner).items() if key != private.PARAMETER_TABLE]
    return list(walk_attribute(values, (Estimator, Data)).instances(nn.Parameter))
