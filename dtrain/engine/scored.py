"""Finding out which weights a validation scores, so that the model files hold those.

They are the model's, unless `valid_step` calls a copy of it, such as an EMA teacher, or a hook swaps others in.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from dtrain import log
from dtrain.estimator import Estimator, named_layers
from dtrain.metrics.meter import Step
from dtrain.progress import Scores
from dtrain.state import digest
from dtrain.storage.module_state import plain_state
from dtrain.storage.serialization import snapshot

MODEL = "self.model"


class ScoredWeights:
    """Owns the weights that a hook swapped in for the latest validation, and sets `scores.scored_copy`."""

    def __init__(self, estimator: Estimator, scores: Scores) -> None:
        self._estimator, self._scores = estimator, scores
        self._swapped: tuple[int, dict[str, Any]] | None = None  # with the step
        self._said = False

    @property
    def module(self) -> nn.Module:
        """The model, or the copy of it that is scored."""
        name = self._scores.scored_copy
        return named_layers(self._estimator).get(name, self._estimator.model) if name else self._estimator.model

    def state(self) -> dict[str, Any] | None:
        """What was scored in place of the model's own weights, if anything was."""
        if self._swapped and self._swapped[0] == self._estimator.progress.step == self._scores.valid_step:
            return self._swapped[1]
        return None if self.module is self._estimator.model else plain_state(self.module)

    @contextmanager
    def around_hooks(self) -> Iterator[None]:
        """Around the hooks that begin a validation."""
        before, self._swapped = self._digests(), None
        yield
        if self._digests() != before:
            self._swapped = self._estimator.progress.step, snapshot(plain_state(self._estimator.model))

    def _digests(self) -> list[str]:
        params = self._estimator.model.parameters()
        return [digest.of_array(p) for p in params if type(p) is nn.Parameter and p.requires_grad and not p.is_sparse]

    def watch(self, valid_step: Callable[[], Step | None]) -> Step | None:
        """Make a pass, and see which of the model and its copies it runs."""
        if not (copies := self._copies()):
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

    def _copies(self) -> dict[str, nn.Module]:
        """The modules outside the model that are of its class, and have weights of the same names and shapes."""
        model = self._estimator.model
        if len(self._estimator.modules()) == 1:
            return {}
        layers = named_layers(self._estimator).items()
        alike = {name: layer for name, layer in layers if type(layer).__name__ == type(model).__name__}
        outside = {name: layer for name, layer in alike.items() if not f"{name}.".startswith(f"{MODEL}.")}
        return {name: layer for name, layer in outside.items() if _shapes(layer) == _shapes(model)}


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in plain_state(module).items()}
