"""Finding out which weights a validation scores, so that the model files hold those.

They are the model's, unless `valid_step` calls a copy of it, such as an EMA teacher, or others are swapped in.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from dtrain import log
from dtrain.cluster import shards
from dtrain.data import Data
from dtrain.estimator import Estimator
from dtrain.hooks import Hook
from dtrain.metrics.meter import Step
from dtrain.progress import Scores
from dtrain.state import digest
from dtrain.state.modules import ModuleFinder
from dtrain.storage.module_state import unwrapped_state_dict
from dtrain.storage.serialization import snapshot

MODEL = "self.model"


class ScoredWeights:
    """Finds the weights that a validation scores. It keeps any that were swapped in, and sets `scores.scored_copy`."""

    def __init__(
        self, estimator: Estimator, hooks: Sequence[Hook], has_hooks_before_pass: bool, scores: Scores
    ) -> None:
        self._estimator = estimator
        self._hooks = hooks
        self._has_hooks_before_pass = has_hooks_before_pass
        self._scores = scores
        self._swapped: tuple[int, dict[str, Any]] | None = None  # the step, and the weights that were swapped in
        self._digest_before: str | None = None  # of the weights as a validation began, if anything may swap them
        self._finders = [ModuleFinder((Estimator, Data, Hook)) for _ in hooks]
        self._has_logged = False

    @property
    def module(self) -> nn.Module:
        """The model, or the copy of it that is scored."""
        name = self._scores.scored_copy
        return self.copies().get(name, self._estimator.model) if name else self._estimator.model

    def state(self) -> dict[str, Any] | None:
        """Return the weights that were scored in place of the model's own, or None if the model's were."""
        if self._swapped and self._swapped[0] == self._estimator.progress.step == self._scores.valid_step:
            return self._swapped[1]
        return None if self.module is self._estimator.model else unwrapped_state_dict(self.module)

    def begin(self) -> None:
        """Record the weights' digest, if the user's code may swap them. Call before a validation's hooks."""
        has_custom_step = type(self._estimator).valid_step is not Estimator.valid_step
        may_swap = has_custom_step or self._has_hooks_before_pass
        self._digest_before = self._digest() if may_swap else None
        self._swapped = None

    def _digest(self) -> str:
        params = self._estimator.model.parameters()
        return digest.of_object([p.detach() for p in params if type(p) is nn.Parameter and p.requires_grad])

    def watch(self, valid_step: Callable[[], Step | None]) -> Step | None:
        """Run a validation's first pass, and detect which weights it uses."""
        if self._digest_before is None:
            return self._watch_copies(valid_step)
        model = self._estimator.model
        calls_no_new_hook = isinstance(model, torch.jit.ScriptModule)
        if calls_no_new_hook or any(map(shards.is_sharded, model.parameters())):  # FSDP swaps in gathered weights
            self._detect_swap()
            return self._watch_copies(valid_step)
        with ExitStack() as hooks:
            parts = model.values() if isinstance(model, nn.ModuleDict) else [model]
            for part in parts:
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(self._detect_swap))
            step = self._watch_copies(valid_step)
        self._detect_swap()
        return step

    def _detect_swap(self, *_: Any) -> None:
        """Copy the weights if they differ from those at `begin`. Only the first call in a validation checks."""
        before = self._digest_before
        self._digest_before = None
        if before is not None and self._digest() != before:
            self._swapped = self._estimator.progress.step, snapshot(unwrapped_state_dict(self._estimator.model))

    def _watch_copies(self, valid_step: Callable[[], Step | None]) -> Step | None:
        """Run the pass with forward hooks, to detect whether it scores the model or one of its copies."""
        copies = self.copies()
        if not copies:
            self._scores.scored_copy = ""
            return valid_step()
        outputs: dict[str, list[Any]] = {}

        def record_output(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            outputs.setdefault(name, []).append(output)

        with ExitStack() as hooks:
            for name, module in {MODEL: self._estimator.model, **copies}.items():
                for layer in module.modules():
                    if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                        hooks.enter_context(layer.register_forward_hook(partial(record_output, name)))
            step = valid_step()
        ran = set(outputs)
        gave_output = {name for name, seen in outputs.items() if step and any(output is step.output for output in seen)}
        scored = gave_output if len(gave_output) == 1 else ran
        self._set_scored(scored.pop() if len(scored) == 1 else "", sorted(ran - {MODEL}))
        return step

    def _set_scored(self, name: str, copies_run: list[str]) -> None:
        """Record which module is scored, where "" means that it is unclear, and tell the user once."""
        self._scores.scored_copy = "" if name == MODEL else name
        if copies_run and name != MODEL and not self._has_logged:
            self._has_logged = True
            if name:
                log.valid.info("Validation scores %s, so the result and the model files have its weights.", name)
            else:
                log.valid.info(
                    "Validation runs the model and %s, and the model files have the model's weights. To have a copy's"
                    " there, return that copy's output in dt.Step(output=...).",
                    ", ".join(copies_run),
                )

    def copies(self) -> dict[str, nn.Module]:
        """Return, by name, the other modules that are of the model's class and have weights of the same shapes."""
        model = self._estimator.model
        candidates = {f"self.{name}": module for name, module in self._estimator.modules().items() if name != "model"}
        for hook, finder in zip(self._hooks, self._finders, strict=True):
            candidates |= {
                f"{type(hook).__name__}.{name}": module for name, module in finder.find(model, vars(hook)).items()
            }
        same_class = {
            name: layer
            for prefix, module in candidates.items()
            if module is not model
            for name, layer in module.named_modules(prefix=prefix)
            if type(layer).__name__ == type(model).__name__ and layer is not model
        }
        return {name: layer for name, layer in same_class.items() if _shapes(layer) == _shapes(model)}


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in unwrapped_state_dict(module).items()}
