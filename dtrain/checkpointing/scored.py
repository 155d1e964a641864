"""Finding out which weights a validation scores, so that the model files hold those.

They are the model's, unless `valid_step` calls a copy of it, such as an EMA teacher, or others are swapped in.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from dtrain import log
from dtrain.data import Data
from dtrain.engine.hook_runner import HookRunner
from dtrain.estimator import Estimator
from dtrain.hooks import Hook
from dtrain.metrics.meter import Step
from dtrain.progress import Scores
from dtrain.state import digest
from dtrain.state.modules import ModuleFinder
from dtrain.storage.module_state import plain_state
from dtrain.storage.serialization import snapshot

MODEL = "self.model"


class ScoredWeights:
    """Owns the weights that were swapped in for the latest validation, and sets `scores.scored_copy`."""

    def __init__(self, estimator: Estimator, hooks: HookRunner, scores: Scores) -> None:
        self._estimator, self._hooks, self._scores = estimator, hooks, scores
        self._swapped: tuple[int, dict[str, Any]] | None = None  # with the step
        self._before: str | None = None  # the digest of the weights as a validation began, if anything may swap them
        self._finders = [ModuleFinder((Estimator, Data, Hook)) for _ in hooks.hooks]
        self._said = False

    @property
    def module(self) -> nn.Module:
        """The model, or the copy of it that is scored."""
        name = self._scores.scored_copy
        return self.copies().get(name, self._estimator.model) if name else self._estimator.model

    def state(self) -> dict[str, Any] | None:
        """What was scored in place of the model's own weights, if anything was."""
        if self._swapped and self._swapped[0] == self._estimator.progress.step == self._scores.valid_step:
            return self._swapped[1]
        return None if self.module is self._estimator.model else plain_state(self.module)

    def begin(self) -> None:
        """Call before a validation's hooks."""
        has_own_step = type(self._estimator).valid_step is not Estimator.valid_step
        may_swap = has_own_step or self._hooks.calls["pre_epoch"] or self._hooks.calls["pre_step"]
        self._before, self._swapped = self._digest() if may_swap else None, None

    def _digest(self) -> str:
        params = self._estimator.model.parameters()
        return digest.of([p.detach() for p in params if type(p) is nn.Parameter and p.requires_grad])

    def watch(self, valid_step: Callable[[], Step | None]) -> Step | None:
        """Make a validation's first pass, and see which weights it runs."""
        if self._before is None:
            return self._watch_copies(valid_step)
        model = self._estimator.model
        if self._estimator.ctx.compile or isinstance(model, torch.jit.ScriptModule):  # which call no new hook
            self._look_for_swap()
            return self._watch_copies(valid_step)
        with ExitStack() as hooks:
            for part in model.values() if isinstance(model, nn.ModuleDict) else [model]:
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(self._look_for_swap))
            step = self._watch_copies(valid_step)
        self._look_for_swap()
        return step

    def _look_for_swap(self, *_: Any) -> None:
        before, self._before = self._before, None
        if before is not None and self._digest() != before:
            self._swapped = self._estimator.progress.step, snapshot(plain_state(self._estimator.model))

    def _watch_copies(self, valid_step: Callable[[], Step | None]) -> Step | None:
        if not (copies := self.copies()):
            self._scores.scored_copy = ""
            return valid_step()
        outputs: dict[str, list[Any]] = {}

        def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            outputs.setdefault(name, []).append(output)

        with ExitStack() as hooks:
            for name, module in {MODEL: self._estimator.model, **copies}.items():
                for layer in module.modules():
                    if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                        hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            step = valid_step()
        ran = {*outputs, MODEL} if self._estimator.ctx.compile else {*outputs}  # compiled code calls no new hook
        gave = {name for name, seen in outputs.items() if step and any(output is step.output for output in seen)}
        scored = gave if len(gave) == 1 else ran
        self._choose(scored.pop() if len(scored) == 1 else "", sorted(ran - {MODEL}))
        return step

    def _choose(self, name: str, copies_run: list[str]) -> None:
        self._scores.scored_copy = "" if name == MODEL else name
        if copies_run and name != MODEL and not self._said:
            self._said = True
            if name:
                log.valid.info("Validation scores %s, so the result and the model files have its weights.", name)
            else:
                log.valid.info(
                    "Validation runs the model and %s, and the model files have the model's weights. To have a copy's"
                    " there, return that copy's output in dt.Step(output=...).",
                    ", ".join(copies_run),
                )

    def copies(self) -> dict[str, nn.Module]:
        """The modules beside the model that are of its class, and have weights of the same names and shapes."""
        model, modules = self._estimator.model, self._estimator.modules()
        held = {f"self.{name}": module for name, module in modules.items() if name != "model"}
        for hook, finder in zip(self._hooks.hooks, self._finders, strict=True):
            held |= {f"{type(hook).__name__}.{name}": own for name, own in finder.find(model, vars(hook)).items()}
        layers = (entry for name, own in held.items() if own is not model for entry in own.named_modules(prefix=name))
        alike = {name: own for name, own in layers if type(own).__name__ == type(model).__name__ and own is not model}
        return {name: layer for name, layer in alike.items() if _shapes(layer) == _shapes(model)}


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in plain_state(module).items()}
