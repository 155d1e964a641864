"""A table of the model's modules, with their parameters, and their output shapes and FLOPs on a real batch."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dtrain.data.splits.steps_only import NoData
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, call_step, step_names
from dtrain.utils import nests
from dtrain.utils.text_table import text_table

MAX_SHAPES_SHOWN = 3  # of a layer with many outputs


@dataclass
class Layer:
    """One module of a Summary: its name in the model, its class (`kind`), and the `shapes` of its first call's output.

    The counts include its sub-layers'. `flops` are those of the forward pass over the batch, in matrix products,
    convolutions and attention.
    """

    name: str
    kind: str
    parameters: int
    trainable: int
    shapes: list[list[int]] = field(default_factory=list)
    flops: int = 0


@dataclass(frozen=True)
class Summary:
    """What `Trainer.summary` returns: `layers`, the model first, on a batch of `samples`. It prints as a table."""

    layers: list[Layer]
    samples: int

    def __str__(self) -> str:
        titles = ("layer", "output", "parameters", "trainable", "FLOPs")
        rows = [_table_row(layer) for layer in self.layers]
        model = self.layers[0]
        total = f"{model.parameters:,} parameters, {model.trainable:,} trainable."
        cost = f"{model.flops / self.samples:,.0f} FLOPs a sample, forward, from a batch of {self.samples}."
        return f"{text_table(titles, rows, left=2)}\n\n{total} {cost}"


def _table_row(layer: Layer) -> tuple[str, ...]:
    if layer.name:
        path = layer.name.split(".")
        title = f"{'  ' * len(path)}{path[-1]} ({layer.kind})"
    else:  # the model itself
        title = layer.kind
    shapes = ["x".join(map(str, shape)) or "scalar" for shape in layer.shapes[:MAX_SHAPES_SHOWN]]
    if len(layer.shapes) > MAX_SHAPES_SHOWN:
        shapes.append("...")
    counts = (f"{count:,}" if count else "" for count in (layer.parameters, layer.trainable, layer.flops))
    return (title, ", ".join(shapes), *counts)


def summarize(estimator: Estimator) -> Summary:
    """Run the estimator's steps on a training batch, and describe each module. Call it with the model in eval mode."""
    train = estimator.data.train
    batch = train.peek() if train else None
    if isinstance(estimator.data, NoData):  # so there are no shapes and no FLOPs
        return Summary([_describe(name, module) for name, module in estimator.model.named_modules()], 1)
    if batch is None:
        raise ConfigError("build_data gave no training samples to run the model on.")
    counter = FlopCounterMode(display=False)
    layers: dict[str, Layer] = {}
    flops_at_entry: list[int] = []  # for each module that is running

    def before_forward(module: nn.Module, inputs: Any) -> None:
        flops_at_entry.append(counter.get_total_flops())

    def after_forward(layer: Layer, module: nn.Module, inputs: Any, output: Any) -> None:
        layer.flops += counter.get_total_flops() - flops_at_entry.pop()
        if not layer.shapes:
            layer.shapes = [list(tensor.shape) for tensor in nests.tensors(output)]

    with ExitStack() as stack:
        for name, module in estimator.model.named_modules():
            layers[name] = _describe(name, module)
            stack.enter_context(module.register_forward_pre_hook(before_forward))
            stack.enter_context(module.register_forward_hook(partial(after_forward, layers[name])))
        stack.enter_context(torch.enable_grad())  # a step may need gradients
        _use_countable_kernels(stack)
        stack.enter_context(counter)
        for name in step_names(estimator):
            call_step(estimator, batch, name)
    _sum_container_flops(layers)
    samples = next((len(tensor) for tensor in nests.tensors(batch) if tensor.ndim), 1)
    return Summary(list(layers.values()), samples)


def _describe(name: str, module: nn.Module) -> Layer:
    parameters = sum(param.numel() for param in module.parameters())
    trainable = sum(param.numel() for param in module.parameters() if param.requires_grad)
    return Layer(name, type(module).__name__, parameters, trainable)


def _use_countable_kernels(undo: ExitStack) -> None:
    """Switch off the fused kernels that hide the products of recurrent layers and attention, until `undo` closes."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    for backend in backends:
        undo.callback(setattr, backend, "enabled", backend.enabled)
        backend.enabled = False
    undo.enter_context(sdpa_kernel(SDPBackend.MATH))


def _sum_container_flops(layers: dict[str, Layer]) -> None:
    """Give each module that was not itself called, such as a ModuleList, the FLOPs of its children."""
    for name, layer in reversed(layers.items()):  # children before their parents
        if not layer.shapes:
            layer.flops = sum(child.flops for key, child in layers.items() if key and key.rpartition(".")[0] == name)
