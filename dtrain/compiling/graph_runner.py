"""Running a traced graph as a compiled program, on one run's tensors."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrain.compiling.programs import Options, Program, make_program
from dtrain.compiling.traced_graph import Call, TracedGraph
from dtrain.compiling.update import Layout, Update
from dtrain.errors import ConfigError
from dtrain.utils import private

_NO_CONTEXT = nullcontext()


class _Binding(NamedTuple):
    """Where a program's inputs are among the tensors of a call and an update, in which a parameter stands twice."""

    program: Program
    firsts: list[int]  # the place of each input
    repeats: list[int]  # the other places
    originals: list[int]  # and for each of those, the first place of the same tensor

    def holds_for(self, tensors: list[Tensor]) -> bool:
        return all(map(is_, map(tensors.__getitem__, self.repeats), map(tensors.__getitem__, self.originals)))


class GraphRunner:
    """Finds or makes the program for each call of a graph, and runs it.

    `on_new` gets a program's digest before a graph's first call of a kind, and may raise to prevent it.
    `persistent` returns the tensors besides parameters that last from step to step.
    """

    def __init__(
        self,
        options: Callable[[], Options],
        on_new: Callable[[str], None],
        persistent: Callable[[], Sequence[Tensor]],
    ) -> None:
        self._options = options
        self._on_new = on_new
        self._device = options().device
        self._replays = CudaGraphInputs(persistent) if options().cuda_graphs else None
        self._bindings: dict[Hashable, _Binding] = {}

    def forget(self) -> None:
        """Treat every call from now on as new, as another process would."""
        self._bindings.clear()

    def run_passes(self, graph: TracedGraph, arguments: Sequence[Any]) -> Sequence[Any]:
        """Compute the outputs and the gradients. A backward pass from the loss then hands those to the parameters."""
        call = graph.split(arguments)
        program, inputs, outputs, grads, _ = self._run(graph, call, None)
        if grads:
            values = [outputs[place] for place in program.differentiable]
            leaves = [inputs[place] for place in program.leaves]
            outputs = list(outputs)
            for place, value in zip(program.differentiable, _Gradients.apply(values, grads, *leaves), strict=True):
                outputs[place] = value
        return graph.join(call, outputs)

    def run_update(
        self, graph: TracedGraph, arguments: Sequence[Any], update: Update
    ) -> tuple[Sequence[Any], Tensor | None]:
        """Compute the outputs, leave the gradients in `.grad`, and make the update. Also returns their norm."""
        call = graph.split(arguments)
        program, inputs, outputs, grads, norm = self._run(graph, call, update)
        for place, grad in zip(program.leaves, grads, strict=True):
            inputs[place].grad = grad
        return graph.join(call, outputs), norm

    def _run(
        self, graph: TracedGraph, call: Call, update: Update | None
    ) -> tuple[Program, list[Tensor], Sequence[Any], list[Tensor], Tensor | None]:
        layout = update.layout if update else None
        tensors = [*call.tensors, *update.tensors] if update else list(call.tensors)
        key = graph, call.fixed, layout
        binding = self._bindings.get(key)
        if binding is None or not binding.holds_for(tensors):
            binding = self._bindings[key] = self._bind(graph, call, layout, tensors)
        program = binding.program
        inputs = list(map(tensors.__getitem__, binding.firsts))

        values = program.constants + update.numbers if update else program.constants.copy()
        for index, value in zip(graph.varying, call.numbers, strict=True):
            values[index] = value
        numbers = torch.tensor(values, dtype=program.number_type, device="cpu").to(self._device, non_blocking=True)

        kind = self._device.type
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _NO_CONTEXT, torch.no_grad():
            if self._replays:
                return program, inputs, *self._replays.call(program, numbers, inputs, update.tensors if update else [])
            return program, inputs, *program.function(numbers, *inputs)

    def _bind(self, graph: TracedGraph, call: Call, layout: Layout | None, tensors: list[Tensor]) -> _Binding:
        first_places: dict[int, int] = {}
        originals = [first_places.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
        firsts = list(first_places.values())
        input_places = {first: place for place, first in enumerate(firsts)}
        places = tuple(input_places[original] for original in originals)
        inputs = [tensors[first] for first in firsts]

        options = self._options()
        key = call.fixed, layout, places, options, tuple((t.shape, t.stride(), t.dtype) for t in inputs)
        if key not in graph.programs:
            graph.programs[key] = make_program(graph, call, inputs, places, layout, options)
        self._on_new(graph.programs[key].digest)
        repeats = [place for place, original in enumerate(originals) if original != place]
        return _Binding(graph.programs[key], firsts, repeats, [originals[place] for place in repeats])


class _Gradients(torch.autograd.Function):
    """Joins a program's outputs to its leaves, for a backward pass that only scales the gradients that it has made."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], grads: list[Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.grads = grads
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, *of_others: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_loss is None or ctx.grads is None or any(grad is not None for grad in of_others):
            raise ConfigError(
                "A loss depends on a tensor that an earlier call of step has kept, and compile has no gradient for"
                " that. Detach the tensor, compute it again, or set compile = no."
            )
        grads = private.foreach("mul")(ctx.grads, of_loss.reshape(()))
        ctx.grads = None
        return None, None, *grads


class CudaGraphInputs:
    """Calls programs so that Inductor can replay them as CUDA graphs.

    A replay copies its inputs, and can write to none, unless they are Parameters. It overwrites its last outputs.
    """

    def __init__(self, persistent: Callable[[], Sequence[Tensor]]) -> None:
        self._persistent = persistent
        self._aliases: dict[str, dict[int, nn.Parameter]] = {}  # by program, and by the place in its inputs

    def call(
        self, program: Program, numbers: Tensor, inputs: list[Tensor], updated: Sequence[Tensor]
    ) -> tuple[list[Any], list[Tensor], Tensor | None]:
        if program.digest not in self._aliases:
            lasting = {tensor for tensor in (*self._persistent(), *updated) if not isinstance(tensor, nn.Parameter)}
            places = (place for place, tensor in enumerate(inputs) if tensor in lasting)
            self._aliases[program.digest] = {place: _as_parameter(inputs[place]) for place in places}
        aliases = self._aliases[program.digest]
        arguments = inputs.copy()
        for place, alias in aliases.items():
            if alias.data_ptr() != inputs[place].data_ptr():
                alias = aliases[place] = _as_parameter(inputs[place])
            arguments[place] = alias
        torch.compiler.cudagraph_mark_step_begin()
        outputs, grads, norm = program.function(numbers, *arguments)
        return [_copy(output) for output in outputs], grads, _copy(norm)


def _as_parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
