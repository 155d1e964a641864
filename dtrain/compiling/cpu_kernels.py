"""What stands in on a CPU for the operations that Inductor, or eager mode, is slow at."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dtrain.model import onednn_matmul
from dtrain.utils import private

aten = torch.ops.aten
MIN_PROBABILITY = 0.01  # of either outcome of a draw, for 16 bits to be exact enough


def decompositions(onednn: bool, eager_rng: bool) -> dict[Any, Callable[..., Any]]:
    """Return a table for `make_fx`. Each function may leave an operation as it is, by returning NotImplemented."""
    _define_operators()
    table: dict[Any, Callable[..., Any]] = {
        aten.max_pool2d_with_indices_backward.default: torch.ops.dtrain.max_pool2d_backward,
        aten.embedding_dense_backward.default: torch.ops.dtrain.embedding_backward,
        aten.native_group_norm_backward.default: _group_norm_backward,
    }
    if not eager_rng:
        table[aten.bernoulli_.float] = _bernoulli_
    if onednn:
        table[aten.mm.default] = lambda left, right: _product(None, left, right)
        table[aten.addmm.default] = _product
    return table


def _bernoulli_(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    """Fill a mask, as for dropout, in the order of its memory."""
    if generator is not None or min(p, 1 - p) < MIN_PROBABILITY:
        return NotImplemented
    draws = torch.ops.dtrain.bernoulli(mask.numel(), p)
    return mask.copy_(draws.as_strided(mask.shape, torch.empty_like(mask).stride()))


def _draw_bernoulli(count: int, p: float) -> Tensor:
    """Take four draws from each of the generator's 64-bit numbers."""
    bits = torch.empty((count + 3) // 4, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    return bits.view(torch.int16)[:count] < round(p * 2**16) - 2**15


def _group_norm_backward(*arguments: Any) -> Any:
    *operands, wanted = arguments
    return torch.ops.dtrain.group_norm_backward(*operands) if all(wanted) else NotImplemented


def _group_norm_gradients(grad: Tensor, inputs: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The first has the inputs' layout, also in a trace, where torch's own function might give another."""
    of_inputs, of_weight, of_bias = aten.native_group_norm_backward(grad, inputs, *others, [True] * 3)
    if of_inputs.stride() != inputs.stride():
        of_inputs = torch.empty_like(inputs).copy_(of_inputs)
    return of_inputs, of_weight, of_bias


def _product(bias: Tensor | None, left: Tensor, right: Tensor, **factors: Any) -> Any:
    """A graph's shapes are few, so each large product can go to oneDNN."""
    shape = onednn_matmul.shape_if_routable(left, right)
    if factors or not (shape and onednn_matmul.is_large(shape) and (bias is None or onednn_matmul.is_row(bias, right))):
        return NotImplemented
    return torch.ops.dtrain.onednn_product(left.contiguous(), right, bias)


@cache
def _define_operators() -> None:
    """Inductor calls an operator of ours as it is."""
    linear = cache(private.onednn_linear)
    _define(
        "onednn_product(Tensor left, Tensor right, Tensor? bias) -> Tensor",
        lambda left, right, bias: linear()(left, right.T, bias, "none", (), ""),
        lambda left, right, bias: left.new_empty(len(left), right.shape[1]),
    )
    _define(
        "max_pool2d_backward(Tensor grad, Tensor input, int[] kernel, int[] stride, int[] padding, int[] dilation,"
        " bool ceil_mode, Tensor indices) -> Tensor",
        aten.max_pool2d_with_indices_backward.default,
        aten.max_pool2d_with_indices_backward.default,
    )
    _define(
        "embedding_backward(Tensor grad, Tensor indices, int rows, int padding_index, bool by_frequency) -> Tensor",
        aten.embedding_dense_backward.default,
        aten.embedding_dense_backward.default,
    )
    _define(
        "group_norm_backward(Tensor grad, Tensor inputs, Tensor mean, Tensor rstd, Tensor? weight, int samples,"
        " int channels, int pixels, int groups) -> (Tensor, Tensor, Tensor)",
        _group_norm_gradients,
        _group_norm_gradients,
    )
    _define(
        "bernoulli(int count, float p) -> Tensor",
        _draw_bernoulli,
        lambda count, p: torch.empty(count, dtype=torch.bool, device="cpu"),
        torch.Tag.nondeterministic_seeded,
    )


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> None:
    name, _, signature = f"dtrain::{schema}".partition("(")
    torch.library.define(name, f"({signature}", tags=tags)
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, fake)
