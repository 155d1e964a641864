"""The module tree, with what a real batch makes of it."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, call_step, step_names
from dtrain.utils import nests
from dtrain.utils.text_table import text_table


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
        rows = []
        for layer in self.layers:
            indent = "  " * (layer.name.count(".") + 1 if layer.name else 0)
            title = f"{indent}{layer.name.rpartition('.')[2]} ({layer.kind})" if layer.name else layer.kind
            shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in layer.shapes[:3])
            counts = (f"{count:,}" if count else "" for count in (layer.parameters, layer.trainable, layer.flops))
            rows.append((title, shapes + ", ..." * (len(layer.shapes) > 3), *counts))
        model, titles = self.layers[0], ("layer", "output", "parameters", "trainable", "FLOPs")
        total = f"{model.parameters:,} parameters, {model.trainable:,} trainable."
        cost = f"{model.flops / self.samples:,.0f} FLOPs a sample, forward, from a batch of {self.samples}."
        return f"{text_table(titles, rows, left=2)}\n\n{total} {cost}"


def summarize(estimator: Estimator) -> Summary:
    """Call this with the model in eval mode."""
    if not estimator.data.train or (batch := estimator.data.train.peek()) is None:
        raise ConfigError("build_data gave no training samples to run the model on.")
    counter, layers, starts = FlopCounterMode(display=False), {}, list[int]()

    def leave(layer: Layer, module: nn.Module, inputs: Any, output: Any) -> None:
        layer.flops += counter.get_total_flops() - starts.pop()
        layer.shapes = layer.shapes or [list(tensor.shape) for tensor in nests.tensors(output)]

    with ExitStack() as stack:
        for name, module in estimator.model.named_modules():
            sizes = [(param.numel(), param.numel() * param.requires_grad) for param in module.parameters()]
            layer = layers[name] = Layer(
                name, type(module).__name__, sum(n for n, _ in sizes), sum(n for _, n in sizes)
            )
            stack.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(counter.get_total_flops())))
            stack.enter_context(module.register_forward_hook(partial(leave, layer)))
        # With gradients, since a step may need them, and with the kernels whose products can be counted.
        libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
        for backend in libraries:  # theirs hide those of recurrent layers
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        for context in (torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter):
            stack.enter_context(context)
        for name in step_names(estimator):
            call_step(estimator, batch, name)
    for name, layer in reversed(layers.items()):
        if not layer.shapes:  # a container that is not itself called
            layer.flops = sum(child.flops for key, child in layers.items() if key and key.rpartition(".")[0] == name)
    return Summary(list(layers.values()), next((len(tensor) for tensor in nests.tensors(batch) if tensor.ndim), 1))
