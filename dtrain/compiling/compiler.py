"""Deciding how much of each step is compiled, and saying why where that is not all of it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain import log, optim
from dtrain.cluster import gathering
from dtrain.compiling import tracing
from dtrain.compiling.graph_runner import GraphRunner
from dtrain.compiling.limits import KEEPS_CHANGING, Limits, TooManyPrograms
from dtrain.compiling.model import CompiledModel
from dtrain.compiling.programs import CannotCompile, CannotUpdate, Options, first_line
from dtrain.compiling.shapes import CommonShapes
from dtrain.compiling.torch_hooks import TorchHooks
from dtrain.compiling.traced_graph import TracedGraph
from dtrain.compiling.update import read_update
from dtrain.compiling.update_rules import READERS
from dtrain.estimator import Estimator, all_buffers, call_step, has_own_optimize, step_names
from dtrain.metrics.meter import Step
from dtrain.model.average import Lerp
from dtrain.update import Objective
from dtrain.utils import private

PASSES_BEFORE_ADVICE = 200  # on shapes that keep changing
_DEFAULT_OBJECTIVE = Objective()
_TORCH = Path(torch.__file__).parent


class Level(IntEnum):
    """How much is compiled."""

    NOTHING = 0
    MODEL = 1
    PASSES = 2  # the step and its backward pass as one graph
    WHOLE = 3  # with the update


_WORDS = {
    Level.NOTHING: "Nothing is compiled, since {}.",
    Level.MODEL: "Only the model is compiled, and not the step, since {}.",
    Level.PASSES: "The step and its backward pass are compiled without the update, since {}.",
    Level.WHOLE: "The whole step is compiled.",
}


class Limit(NamedTuple):
    """The most that can be compiled, and the reason."""

    level: Level = Level.WHOLE
    reason: str = ""

    def describe(self) -> str:
        return _WORDS[self.level].format(self.reason)


class WholeStep(NamedTuple):
    step: Step | None
    norm: Any  # of the gradients, if there is a step


def update_limit(estimator: Estimator) -> Limit:
    """What the estimator's way of updating leaves to be compiled."""
    if estimator.ctx.precision == "fp16":
        return Limit(Level.MODEL, "fp16 scales the loss before the backward pass")
    if has_own_optimize(estimator):
        return Limit(Level.PASSES, "the estimator has its own optimize")
    if step_names(estimator) != [""]:
        return Limit(Level.PASSES, "the optimizers have names")
    for optimizer in optim.flatten(estimator.optimizer).values():
        if type(optimizer) not in READERS or private.has_replaced_step(optimizer):
            return Limit(Level.PASSES, f"this {type(optimizer).__name__} is not torch's plain SGD, Adam or AdamW")
    if estimator.data.placement.cluster.size > 1:
        return Limit(Level.PASSES, "the ranks exchange their gradients")
    return Limit()


class StepCompiler:
    """Runs a rank's steps at the highest Level that works. What it has found not to work is part of the run's state.

    That holds for the `code` that it was found with. `limit` is what the runtime allows.
    """

    def __init__(self, estimator: Estimator, limit: Limit, code: str, onednn: bool, undo: ExitStack) -> None:
        self._estimator = estimator
        self._cluster = estimator.data.placement.cluster
        self._optimizers = list(optim.flatten(estimator.optimizer).values())
        self._code = code
        self._onednn = onednn
        # The model stays compiled for its backward pass, which may call it again to recompute activations.
        self.around_passes = ExitStack()
        self.eager_rng = False  # for comparing with eager mode

        self._given = min(limit, update_limit(estimator))  # by the settings and this machine
        self._found = Limit()
        self._shapes = CommonShapes()
        self._limits = Limits()
        self.begin_step()
        self.hooks = TorchHooks(estimator, self._optimizers)
        self._said: set[Limit] = set()
        self._pass_is_eager = False  # whether a step that was not taken whole is left to eager mode
        self._norm: Tensor | None = None

        self.dynamo = undo.enter_context(closing(tracing.DynamoSettings()))
        if estimator.device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
            undo.enter_context(_repeatable_sums())

    @property
    def limit(self) -> Limit:
        return min(self._given, self._found)

    def describe(self) -> str:
        """Say how much has been compiled so far."""
        return min([self.limit, *self._said]).describe()

    def options(self) -> Options:
        device = self._estimator.device
        mode = self._estimator.ctx.compile_mode
        cuda_graphs = device.type == "cuda" and mode != "max-autotune-no-cudagraphs"
        return Options(device, cuda_graphs, mode.startswith("max-autotune"), self.eager_rng, self._onednn)

    @property
    def has_begun(self) -> bool:
        """Whether the run has compiled a step, or tried to."""
        return bool(self._shapes.chosen)

    # Training.

    def begin_step(self) -> None:
        """Note the state that `abandon_step` goes back to."""
        self._before_step = self._found, copy(self._shapes), copy(self._limits)

    def abandon_step(self) -> None:
        """Forget a step that has raised. Its passes would otherwise have a say in which later ones are compiled."""
        self._found, self._shapes, self._limits = self._before_step
        self._pass_is_eager = False
        self._graphs.forget()

    def takes_whole_step(self, passes: Sequence[tuple[Any, int]]) -> bool:
        """Whether to try `whole_step` for a batch of these passes. Ask once for each step."""
        if self.limit.level < Level.WHOLE:
            return False
        if len(passes) != 1:
            self._say(Limit(Level.PASSES, "a step has several passes"))
            return False
        self.hooks.refresh()
        if self.hooks.around_update:
            self._say(Limit(Level.PASSES, "a weight or the optimizer has a hook of torch's"))
            return False
        self._pass_is_eager = True
        return self._admit(passes[0][0])

    def whole_step(self, inputs: Any, average: Lerp | None) -> WholeStep | None:
        """Take a step as one graph. If that turns out to be impossible, nothing has changed, and it returns None."""
        self._update = read_update(self._optimizers, self._estimator.ctx["clip_norm"], average)
        self._norm = None
        try:
            step = self._trace(self._run_update, inputs, _DEFAULT_OBJECTIVE)
        except CannotUpdate as error:
            self._handle_lacking_parameter(error.tensor)
            return None
        except CannotCompile:
            return None
        self._pass_is_eager = False
        return WholeStep(step, self._norm)

    def call_step(self, inputs: Any, objective: Objective) -> Step | None:
        """Do what `call_step` does. A backward pass from the loss gives the gradients, however it was computed."""
        self.around_passes.close()
        is_eager = self._pass_is_eager or gathering.is_intercepted() or not self._admit(inputs)
        self._pass_is_eager = False
        if self.limit.level == Level.MODEL and self._limits.is_exceeded:
            self._lower(Level.NOTHING, KEEPS_CHANGING)
        self._say(self.limit)
        if not is_eager and self.limit.level >= Level.PASSES:
            self.hooks.refresh()
            try:
                return self._trace(self._graphs.run_passes, inputs, objective)
            except CannotCompile:
                pass
        elif not is_eager and self.limit.level == Level.MODEL:
            self.hooks.refresh()
            self._limits.begin_step(self._estimator.progress.step)
            self.around_passes.enter_context(self.model.running(self.hooks.on_layers, self._limits))
        return call_step(self._estimator, inputs, objective.optimizer, objective.function)

    def _admit(self, inputs: Any) -> bool:
        shapes = self._shapes
        is_admitted = shapes.admit(inputs)
        if shapes.passes == PASSES_BEFORE_ADVICE and 2 * shapes.left_out > shapes.passes:
            log.std.info(
                "Most steps are not compiled, since their shapes vary. Pad the batches to a few lengths.",
                extra=log.NOTICE,
            )
        return is_admitted

    def _trace(self, runner: tracing.RunGraph, inputs: Any, objective: Objective) -> Step | None:
        """Run the step through Dynamo. If that cannot be done, lower the limit and raise CannotCompile."""
        self._limits.begin_step(self._estimator.progress.step)
        self.dynamo.apply()
        try:
            return tracing.run_step(runner, self._estimator, inputs, objective, self.hooks.on_layers)
        except CannotCompile as error:
            self._lower(Level.NOTHING if isinstance(error, TooManyPrograms) else Level.MODEL, str(error))
            raise
        except Exception as error:
            if not private.is_compiler_error(error):
                raise
            self._handle_compiler_error(error, Level.MODEL)
            raise CannotCompile from error

    def _run_update(self, graph: TracedGraph, arguments: Sequence[Any]) -> Sequence[Any]:
        outputs, self._norm = self._graphs.run_update(graph, arguments, self._update)
        return outputs

    @cached_property
    def _graphs(self) -> GraphRunner:
        return self.new_runner(lambda digest: self._limits.add(digest))

    def new_runner(self, on_new: Callable[[str], None]) -> GraphRunner:
        return GraphRunner(self.options, on_new, lambda: all_buffers(self._estimator))

    @cached_property
    def model(self) -> CompiledModel:
        def on_failure(error: Exception) -> None:
            self._handle_compiler_error(error, Level.NOTHING)

        self.dynamo.close()
        return CompiledModel(self._estimator.model, self.options().autotune, on_failure)

    # Falling back.

    def _handle_lacking_parameter(self, lacking: Tensor | None) -> None:
        """A parameter's first update, which makes its state, is eager. A tensor in no optimizer never gets one."""
        params = {param for optimizer in self._optimizers for param in optim.parameters(optimizer)}
        if lacking is not None and lacking not in params:
            self._lower(Level.PASSES, f"a tensor of shape {list(lacking.shape)} gets a gradient and is in no optimizer")

    def _handle_compiler_error(self, error: Exception, level: Level) -> None:
        log.std.debug("Compiling failed.", exc_info=error)
        if private.is_missing_compiler(error):  # which the next machine may have
            self._given = Limit(
                Level.NOTHING, "this machine has no compiler that torch can use. Install g++, or set CXX"
            )
            self._say(self._given)
        else:
            self._lower(level, _explain(error))

    def _lower(self, level: Level, reason: str) -> None:
        self._found = min(self._found, Limit(level, reason))
        if level == Level.MODEL:  # whose traces are counted afresh
            self._limits = Limits()
        self._say(self._found)

    def _say(self, limit: Limit) -> None:
        if limit.level < Level.WHOLE and limit not in self._said:
            self._said.add(limit)
            log.std.info("%s", limit.describe(), extra=log.NOTICE)

    # The run's state.

    def state_dict(self) -> dict[str, Any]:
        own = {
            "level": int(self._found.level),
            "reason": self._found.reason,
            "shapes": self._shapes.state_dict(),
            "limits": self._limits.state_dict(),
        }
        return {"code": self._code, "ranks": list(self._cluster.all_gather(own))}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._found = Limit()
        self._shapes = CommonShapes()
        self._limits = Limits()
        self._graphs.forget()
        self.hooks.forget()
        if not state or len(state["ranks"]) != self._cluster.size:
            return
        own = state["ranks"][self._cluster.rank]
        self._shapes.load_state_dict(own["shapes"])
        if state["code"] == self._code:  # a step that was mended is tried again
            self._found = Limit(Level(own["level"]), own["reason"])
            self._limits.load_state_dict(own["limits"])


def _explain(error: Exception) -> str:
    """What torch could not trace or compile, and the last place in the code that it names."""
    places = re.findall(r'File "([^"]+)", line (\d+)', str(error).partition("from user code:")[2])
    own = [(file, line) for file, line in places if not Path(file).is_relative_to(_TORCH)] or places
    where = f" at {Path(own[-1][0]).name}:{own[-1][1]}" if own else ""
    return f"torch cannot compile it{where} ({first_line(error)})"


@contextmanager
def _repeatable_sums() -> Iterator[None]:
    """Keep Inductor's threads from adding into one tensor in any order, as for an embedding's gradient."""
    deterministic: Any = torch.utils.deterministic
    with ExitStack() as undo:
        undo.callback(torch.set_deterministic_debug_mode, "default")
        undo.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)
        torch.set_deterministic_debug_mode("warn")
        deterministic.fill_uninitialized_memory = False
        yield
