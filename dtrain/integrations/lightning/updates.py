"""The updates of modules that take part in them: by hooks around the optimizer's step, or by manual optimization.

Each class is mixed into a LightningEstimator.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain import optim
from dtrain.errors import ConfigError
from dtrain.integrations.lightning.classes import overrides
from dtrain.metrics.meter import Step

_UPDATE_HOOKS = (
    "on_before_zero_grad",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose(module: Any) -> type | None:
    """The class with the module's `optimize`, or None if dtrain's own does all that the module asks for."""
    if not module.automatic_optimization:
        return ManualUpdate
    return HookedUpdate if any(overrides(module, name) for name in _UPDATE_HOOKS) else None


def check_settings(module: Any, ctx: Any) -> None:
    """Raise ConfigError for a setting that takes over what the module does itself."""
    name = type(module).__name__
    if module.automatic_optimization:
        if ctx.clip_norm and overrides(module, "configure_gradient_clipping"):
            raise ConfigError(f"{name} clips in configure_gradient_clipping. Give the limit there, not as clip_norm.")
    elif ctx.clip_norm:
        raise ConfigError(f"{name} has manual optimization, so clip_norm cannot apply. Call self.clip_gradients.")
    elif ctx.shard is True:
        raise ConfigError(f"{name} has manual optimization, which cannot be combined with shard.")


class HookedUpdate:
    """Automatic optimization, with the hooks that see the whole batch's gradient."""

    def optimize(self: Any, batch: Any) -> None:
        module = self.model
        (optimizer,) = self.view.optimizers

        def closure() -> Tensor:
            loss = self.compute_gradients(batch)
            module.on_before_zero_grad(optimizer)
            module.on_after_backward()
            return loss

        module.optimizer_step(module.current_epoch, self.events.batch_idx, module.optimizers(), closure)

    def step_optimizer(self: Any, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = closure() if closure else None
        self.model.on_before_optimizer_step(optimizer)
        if overrides(self.model, "configure_gradient_clipping"):
            self.model.configure_gradient_clipping(optimizer, gradient_clip_val=None, gradient_clip_algorithm=None)
        self.apply_gradients()
        return loss


class ManualUpdate:
    """Manual optimization. `training_step` runs once on each rank, and `manual_backward` combines the ranks."""

    def optimize(self: Any, batch: Any) -> None:
        if self.data.placement.accumulate > 1 or len(batch.local_passes) > 1:
            raise ConfigError(
                f"{type(self.model).__name__} has manual optimization, so its batches cannot be divided into passes."
                " Keep accumulate at 1."
            )
        dtype = _AUTOCAST_DTYPES.get(self.ctx.precision)
        # Without the cache, since the weights change inside.
        with torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else nullcontext():
            self.steps.train(batch.local_passes[0])

    def step(self: Any, batch: Any) -> Tensor:
        raise ConfigError(
            f"{type(self.model).__name__} has manual optimization, so its step cannot be run apart from the update."
            " Give any lazy layers their shapes in setup."
        )

    def manual_backward(self: Any, loss: Tensor, *args: Any, **options: Any) -> None:
        """Add the gradient of the ranks' mean loss to what is in `.grad`."""
        if self.ctx.precision == "fp16":  # an overflow repeats the backward pass
            options["retain_graph"] = True
        params = [param for optimizer in self.view.optimizers for param in optim.parameters(optimizer)]
        earlier = {param: param.grad for param in params if param.grad is not None}
        self.model.on_before_backward(loss)
        with torch.autocast(self.device.type, enabled=False) if self.ctx.precision != "fp32" else nullcontext():
            self.compute_gradients(None, partial(_as_step, loss, self.logs.batch_size, args, options))
        for param, grad in earlier.items():
            param.grad = grad if param.grad is None else grad.add_(param.grad)
        self.model.on_after_backward()

    def step_optimizer(self: Any, optimizer: Optimizer, closure: Callable[[], Any] | None, **options: Any) -> Any:
        def evaluate() -> Any:
            loss = closure() if closure else None
            self.model.on_before_optimizer_step(optimizer)
            return loss

        if closure:
            options["closure"] = evaluate
        else:
            evaluate()
        loss = optimizer.step(**options)
        self.events.manual_steps += 1
        return loss


def _as_step(loss: Tensor, count: int, args: tuple[Any, ...], options: dict[str, Any], _: None) -> Step:
    """A loss that has been computed already, as a step's result. Its backward pass is made with these arguments."""
    if not (args or options):
        return Step(loss, count)
    gradient, *rest = args or [options.get("gradient")]
    others = {key: value for key, value in options.items() if key != "gradient"}

    def run_backward(scale: Tensor) -> None:
        loss.backward(scale.reshape(loss.shape) if gradient is None else scale * gradient, *rest, **others)

    stand_in = loss.detach().mean().requires_grad_()
    stand_in.register_hook(run_backward)
    return Step(stand_in, count)
