"""Every private name of another library that dtrain relies on. tests/utils/test_private.py has a test for each.

No library is imported until a function needs it. Where a name is gone, the function takes the public way if there is
one, or else raises `Unsupported`. A name that is only compared with others can fail nothing.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from dtrain.errors import Error

if TYPE_CHECKING:
    from socket import socket

    from torch import Tensor, nn


class Unsupported(Error):
    """The installed version of a library lacks a private name."""


def _unsupported(name: str, purpose: str) -> Unsupported:
    return Unsupported(
        f"dtrain needs {name} for {purpose}, and the installed version of that library lacks it. Upgrade dtrain, or"
        " install an earlier version of the library."
    )


def _optional(name: str) -> Any:
    """Return what "module:attribute" stands for, or None if it does not exist."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _required(name: str, purpose: str) -> Any:
    if (found := _optional(name)) is None:
        raise _unsupported(name.replace(":", "."), purpose)
    return found


_required_cached = cache(_required)  # for what every step calls


def _attribute(owner: Any, name: str, purpose: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _unsupported(f"{type(owner).__module__}.{type(owner).__name__}.{name}", purpose) from None


# torch: modules

PARAMETER_TABLE = "_parameters"
MODULE_TABLES = PARAMETER_TABLE, "_buffers", "_modules"  # the attributes in which a module has its weights and layers
FORWARD_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks"
RNN_WEIGHT_REFERENCES = "_flat_weight_refs"
RNN_WEIGHT_LIST = "_flat_weights"
OPTIMIZER_BOOKKEEPING = {  # attributes that torch changes on an optimizer, and that have no bearing on its updates
    "_opt_called", "_need_device_dtype_check_for_fused", "_warned_capturable_if_run_uncaptured",
}  # fmt: skip
RESET_METHODS = "reset_parameters", "_reset_parameters"
COMPILED_PREFIX = "_orig_mod."  # the level that torch.compile adds to a parameter's name


def parameter_table(layer: nn.Module) -> dict[str, Any]:
    """Return the layer's direct parameters by name, including those that are None. Writing to it changes the layer."""
    return _attribute(layer, PARAMETER_TABLE, "replacing parameters")


def buffer_table(layer: nn.Module) -> dict[str, Any]:
    """Return the layer's direct buffers by name, including those that are None. Writing to it changes the layer."""
    return _attribute(layer, "_buffers", "restoring buffers")


def hook_tables(layer: nn.Module) -> list[dict[Any, Any]]:
    """Return the dicts that hold the layer's hooks of every kind, by the ids of their handles."""
    return [table for name, table in vars(layer).items() if "_hooks" in name and isinstance(table, dict)]


def global_hook_tables() -> list[dict[Any, Any]]:
    """Return the dicts that hold the hooks around every layer's forward and backward passes."""
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return [_required(f"torch.nn.modules.module:_global_{kind}_hooks", "the setting compile") for kind in kinds]


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Return what a call of the module runs, its hooks included, unless it is compiled."""
    return _attribute(module, "_call_impl", "the setting compile")


@contextmanager
def replacing_call(module: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """Have a module's calls go to `call`, as `Module.compile` does."""
    before = vars(module).get("_compiled_call_impl")
    module._compiled_call_impl = call
    try:
        yield
    finally:
        module._compiled_call_impl = before
        if before is None:
            del module._compiled_call_impl


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """Return the method that initialises the module's parameters. In Attention and Transformer it is private."""
    return next((getattr(module, name) for name in RESET_METHODS if hasattr(module, name)), None)


# torch: tensors and autograd


def storage_id(tensor: Tensor) -> int:
    """Return an id that is equal for tensors that share a storage. Unlike the data's address, it survives a resize."""
    return _attribute(tensor.untyped_storage(), "_cdata", "telling which tensors share memory")


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if any."""
    return _attribute(tensor, "_base", "the setting shard")


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """The table that `register_hook` fills."""
    return _attribute(tensor, "_backward_hooks", "finding a tensor's hooks")


def set_gradient_hooks(tensor: Tensor, hooks: dict[int, Any] | None) -> None:
    tensor._backward_hooks = hooks


def post_accumulate_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """The table that `register_post_accumulate_grad_hook` fills."""
    return _attribute(tensor, "_post_accumulate_grad_hooks", "finding a tensor's hooks")


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return int(_required_cached("torch:autograd._get_sequence_nr", "the setting shard")())


def node_number(node: Any) -> int:
    return _attribute(node, "_sequence_nr", "the setting shard")()


def is_reentrant_checkpoint(node: Any) -> bool:
    return type(node).__name__ == "CheckpointFunctionBackward"


@cache
def foreach(method: str) -> Callable[..., Any]:
    """Return a function that applies a tensor method, such as "mul_", to a list of tensors in one call.

    Each operand is a list too, or a single value for all tensors.
    """
    return _optional(f"torch:_foreach_{method}") or partial(_foreach_fallback, method)


def _foreach_fallback(method: str, tensors: Sequence[Tensor], *operands: Any) -> list[Tensor]:
    columns = [operand if isinstance(operand, list) else [operand] * len(tensors) for operand in operands]
    return [getattr(tensor, method)(*arguments) for tensor, *arguments in zip(tensors, *columns, strict=True)]


# torch: optimizers


def step_hook_tables(optimizer: Any) -> list[dict[Any, Any]]:
    """Return the dicts that hold the hooks around this optimizer's step, and around every optimizer's."""
    purpose = "the setting compile"
    own = [_attribute(optimizer, f"_optimizer_step_{when}_hooks", purpose) for when in ("pre", "post")]
    names = (f"torch.optim.optimizer:_global_optimizer_{when}_hooks" for when in ("pre", "post"))
    return own + [_required(name, purpose) for name in names]


def has_replaced_step(optimizer: Any) -> bool:
    """Whether the optimizer's `step` was replaced on the object itself, other than by a scheduler of torch's."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


# torch: compiling


def is_compiler_error(error: BaseException) -> bool:
    """Whether torch.compile has raised this, rather than the code that it has compiled."""
    return type(error).__module__.startswith(("torch._dynamo.", "torch._inductor."))


def compile_with_inductor(module: Any, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Do what Dynamo's default back end does with a graph."""
    compile_fx = _required("torch._inductor.compile_fx:compile_fx", "the setting compile")
    return compile_fx(module, inputs, config_patches=options)


def is_inductor_error(error: BaseException) -> bool:
    """Whether Inductor has failed. Dynamo's exceptions pass through it too, and some only ask for another trace."""
    return type(error).__module__.startswith("torch._inductor.")


def trace_refusal(reason: str) -> Exception:
    """Return the error that has Dynamo run a function eagerly, or with `fullgraph` give up."""
    return _required("torch._dynamo.exc:Unsupported", "the setting compile")(reason)


def keeping_numpy_rng() -> AbstractContextManager[None]:
    """Have Dynamo leave `np.random` out of its graphs, where it would draw from torch's generator."""
    return _required_cached("torch._dynamo:config", "the setting compile").patch(use_numpy_random_stream=True)


def is_missing_compiler(error: BaseException) -> bool:
    """Whether such an error says that there is no C++ compiler, or no Triton that can be used."""
    names = {type(cause).__name__ for cause in (error, getattr(error, "inner_exception", None))}
    return bool(names & {"InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton"})


def has_activation_checkpoints(module: Any) -> bool:
    """Whether a graph from Dynamo calls torch.utils.checkpoint."""
    return any("activation_checkpoint" in str(node.target) for node in module.graph.nodes)


# torch: kernels


def dispatch_mode_class() -> Any:
    """Return `TorchDispatchMode`, or else a base class that fails only when it is instantiated."""
    name = "torch.utils._python_dispatch:TorchDispatchMode"

    class Missing:
        def __init__(self) -> None:
            raise _unsupported(name.replace(":", "."), "rehearsing a step")

    return _optional(name) or Missing


def schema(operation: Any) -> Any:
    """An operation's signature: `is_mutable`, and `arguments` that each have `name` and `is_write`."""
    return _attribute(operation, "_schema", "rehearsing a step")


def onednn_linear() -> Callable[..., Tensor]:
    """The kernel that takes (input, weight, bias, "none", (), "")."""
    return _required("torch:ops.mkldnn._linear_pointwise.default", "matrix products through oneDNN")


def temporary_kernels() -> AbstractContextManager[Any]:
    """A `torch.library.Library` whose kernels stand in for torch's until the context ends."""
    return _required("torch:library._scoped_library", "matrix products through oneDNN")("aten", "IMPL")


# torch: sharding

FSDP_ATTRIBUTE_PREFIX = "__composable_api"
SHARDED_INDEX_NAMES = {  # by module: what the pickled index of a distributed checkpoint names
    "torch.distributed.checkpoint.metadata": {"_MEM_FORMAT_ENCODING"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
}


def local_tensor(sharded: Any) -> Tensor:
    """A DTensor's rows on this rank, not copied, and without the autograd node that `to_local` makes."""
    try:
        return sharded._local_tensor
    except AttributeError:
        return sharded.detach().to_local()


def forget_fsdp_state(layer: nn.Module) -> None:
    """Take the layer out of the table in which FSDP finds those that it has sharded."""
    _required("torch.distributed._composable_state:_module_state_mapping", "the setting shard").pop(layer, None)


# torch: data loading


def collator(by_type: dict[Any, Any]) -> Callable[[Any], Any]:
    """Return `default_collate`, extended by quicker functions that give the same result for values of some types."""
    if (found := _collate_parts()) is None:
        return pkgutil.resolve_name("torch.utils.data:default_collate")
    collate, defaults = found
    return partial(collate, collate_fn_map=defaults | by_type)


@cache
def _collate_parts() -> tuple[Any, Any] | None:
    collate = _optional("torch.utils.data._utils.collate:collate")
    defaults = _optional("torch.utils.data._utils.collate:default_collate_fn_map")
    return (collate, defaults) if collate and defaults else None


def shut_down_workers(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator, if it has any. Otherwise they end when it is collected."""
    getattr(iterator, "_shutdown_workers", lambda: None)()


# Hugging Face

# The stages of a stream whose state holds all of their place. A shuffle buffer is lost.
STREAM_STAGES_SAVED_IN_FULL = {
    "IterableDataset", "ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable", "FormattedExamplesIterable", "MappedExamplesIterable", "FilteredExamplesIterable",
    "SkipExamplesIterable", "TakeExamplesIterable",
}  # fmt: skip


def layer_initializer(model: nn.Module) -> Callable[..., None] | None:
    """The method by which a transformers model initialises one of its layers."""
    return getattr(model, "_init_weights", None)


# pydantic


def validators(model: type) -> list[Any]:
    """The functions that a model's class has as field validators, and then as model validators."""
    try:
        decorators = model.__pydantic_decorators__  # type: ignore[attr-defined]
        found = *decorators.field_validators.values(), *decorators.model_validators.values()
        return [decorator.func for decorator in found]
    except AttributeError:
        raise _unsupported("pydantic.BaseModel.__pydantic_decorators__", "the validators of Settings") from None


# Horovod


def notification_socket(manager: Any) -> socket:
    """Return the socket on which a worker's notification manager listens for horovodrun."""
    path = "_service._server.socket"
    try:
        return attrgetter(path)(manager)
    except AttributeError:
        raise _unsupported(f"horovod.common.elastic.notification_manager.{path}", "an elastic job") from None


# The private parts of the patterns in dtrain.state, which match a class's module, or a pickle's "module:name"

ABC_MODULE = "_abc"
CONSTANT_MODULES = rf"_regex|{ABC_MODULE}"
RESOURCE_MODULES = (
    r"_(thread|queue|socket|ssl|multiprocessing|asyncio|weakref(set)?|contextvars|csv)|torch\._(dynamo|inductor|C)"
)
SAFE_STDLIB_NAMES = r"(_random|_decimal):[\w.]+|re:_compile|pathlib\._local:(Pure)?PosixPath"
SAFE_CONSTRUCTOR_NAMES = (
    r"torch\._C:(Generator|Size|device)|numpy\._?core\.multiarray:scalar|pyarrow\.lib:_restore_array"
    r"|pandas[\w.]*:(_?_?(pyx_)?unpickle\w*|_\w+_unpickle|_new_\w+)"
)


# Lightning and torchmetrics

LIGHTNING_OPTIMIZERS = "_lightning_optimizers"  # what `LightningModule.optimizers` reads of the trainer's strategy


def lightning_trainer(module: nn.Module) -> Any:
    """Return the trainer that a LightningModule is attached to, or None, where its `trainer` would raise."""
    return _attribute(module, "_trainer", "training a LightningModule")


def hparams_argument(module: nn.Module) -> str | None:
    """Return the constructor's argument that `save_hyperparameters` has taken all of a module's `hparams` from."""
    return getattr(module, "_hparams_name", None)


def last_batch_value(metric: nn.Module) -> Any:
    """Return what a torchmetrics object gave when it was last called, or None if it has only been updated."""
    return _attribute(metric, "_forward_cache", "logging a metric")
