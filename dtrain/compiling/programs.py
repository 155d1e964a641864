"""Making one function of a traced forward pass, its backward pass and the update, and compiling it with Inductor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from dtrain.compiling import cpu_kernels
from dtrain.compiling.traced_graph import Call, TracedGraph
from dtrain.compiling.update import Layout, apply_update, updated_parameters
from dtrain.state import digest
from dtrain.utils import private

MIN_ELEMENTS_PER_THREAD = 16_384  # waking a thread costs as much as computing so many

_compiled: dict[str, Callable[..., Any]] = {}  # by digest, for all runs of the process


class CannotCompile(Exception):
    """The step cannot be one graph. The message ends a sentence that begins with "since"."""


class CannotUpdate(Exception):
    """The graph gives a gradient to a tensor that the update lacks, or to none at all."""

    def __init__(self, tensor: Tensor | None) -> None:
        self.tensor = tensor


class Options(NamedTuple):
    """How a run has its graphs compiled."""

    device: torch.device
    cuda_graphs: bool
    autotune: bool
    eager_rng: bool  # whether random numbers are those of eager mode, which is slower
    onednn: bool

    def for_inductor(self) -> dict[str, Any]:
        return {
            "cpp_wrapper": self.device.type == "cpu",
            "cpp.min_chunk_size": MIN_ELEMENTS_PER_THREAD,
            "size_asserts": False,  # Dynamo's guards have checked the inputs
            "triton.cudagraphs": self.cuda_graphs,
            "max_autotune": self.autotune,
            "fallback_random": self.eager_rng,
        }


@dataclass
class Program:
    """`function(numbers, *inputs)` returns the forward pass's outputs, the gradients, and after an update their norm.

    `numbers` has the graph's operands, of which `constants` are those that never vary, and then the update's.
    """

    function: Callable[..., tuple[list[Any], list[Tensor], Tensor | None]]
    digest: str  # the same for the same operations and shapes, in any process
    constants: list[float]
    number_type: torch.dtype
    leaves: list[int]  # the places in the inputs of the tensors that the gradients are for
    differentiable: list[int]  # the places in the outputs of those that depend on a leaf, with the loss first


def make_program(
    graph: TracedGraph,
    call: Call,
    inputs: Sequence[Tensor],
    places: Sequence[int],
    update: Layout | None,
    options: Options,
) -> Program:
    """Trace a program, which is compiled in its first call. Nothing is computed, and no tensor changes.

    `places` has the place in `inputs` of each of the call's tensors, and then of each of the update's.
    """
    if private.has_activation_checkpoints(graph.module):
        raise CannotCompile("it recomputes activations")
    joint = _Joint(graph, call, inputs, places, update, options.device)
    has_doubles = graph.has_double_operands or any(tensor.dtype == torch.float64 for tensor in inputs)
    number_type = torch.float64 if has_doubles else torch.float32
    count = len(graph.operands) + (2 + sum(group.numbers for group in update.groups) if update else 0)
    numbers = torch.empty(count, dtype=number_type, device=options.device)
    examples = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    kernels = cpu_kernels.decompositions(options.onednn, options.eager_rng) if options.device.type == "cpu" else {}
    try:
        module = make_fx(lambda *arguments: joint.run(*arguments), kernels, tracing_mode="fake")(numbers, *examples)
    except (CannotCompile, CannotUpdate):
        raise
    except Exception as error:
        raise CannotCompile(f"tracing its backward pass raised {type(error).__name__}: {first_line(error)}") from error
    name = _digest(module, inputs, options)
    if name not in _compiled:
        _compiled[name] = torch.compile(module.forward, fullgraph=True, dynamic=False, options=options.for_inductor())
    return Program(_compiled[name], name, joint.constants, number_type, joint.leaves, joint.differentiable)


class _Joint:
    """The function that a program is traced from. It notes what tracing shows of the graph."""

    def __init__(
        self,
        graph: TracedGraph,
        call: Call,
        inputs: Sequence[Tensor],
        places: Sequence[int],
        update: Layout | None,
        device: torch.device,
    ) -> None:
        self._graph = graph
        self._call = call
        self._real_inputs = inputs
        self._forward_places = places[: len(call.tensors)]
        self._update_places = places[len(call.tensors) :]
        self._update = update
        self._device = device
        self.constants: list[float] = []
        self.leaves: list[int] = []
        self.differentiable: list[int] = []

    def run(self, numbers: Tensor, *inputs: Tensor) -> tuple[list[Any], list[Tensor], Tensor | None]:
        call = self._call._replace(tensors=[inputs[place] for place in self._forward_places])
        outputs, loss, self.constants = self._graph.run(call, numbers)
        norm = None
        with torch.autocast(self._device.type, enabled=False):
            grads = self._backward(loss, inputs) if loss is not None and loss.requires_grad else {}
            if grads:
                depending = (place for place, output in enumerate(outputs) if getattr(output, "grad_fn", None))
                self.differentiable = sorted(depending, key=lambda place: outputs[place] is not loss)
            if self._update and loss is not None:
                norm = self._apply(self._update, numbers[len(self.constants) :], inputs, grads)
        return outputs, list(grads.values()), norm

    def _backward(self, loss: Tensor, inputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        places = [place for place in dict.fromkeys(self._forward_places) if inputs[place].requires_grad]
        grads = torch.autograd.grad(loss, [inputs[place] for place in places], allow_unused=True)
        reached = {place: grad for place, grad in zip(places, grads, strict=True) if grad is not None}
        if any(grad.is_sparse or grad.is_complex() for grad in reached.values()):
            raise CannotCompile("it has sparse or complex gradients")
        self.leaves = list(reached)
        return {inputs[place]: grad for place, grad in reached.items()}

    def _apply(self, update: Layout, numbers: Tensor, inputs: Sequence[Tensor], grads: dict[Tensor, Tensor]) -> Tensor:
        tensors = [inputs[place] for place in self._update_places]
        updated = set(updated_parameters(update, tensors))
        lacking = next((self._real_inputs[place] for place in self.leaves if inputs[place] not in updated), None)
        if lacking is not None or not grads:
            raise CannotUpdate(lacking)
        return apply_update(update, tensors, numbers, grads)


def _digest(module: fx.GraphModule, inputs: Sequence[Tensor], options: Options) -> str:
    code = [part.code for part in module.modules() if isinstance(part, fx.GraphModule)]  # with torch.cond's branches
    constants = list(module.buffers())
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
    return digest.of_object([code, constants, repr(layouts), repr(options.for_inductor())])


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:160]
