"""A graph from Dynamo, divided into its Python numbers and its tensors.

Dynamo first takes a number for a constant, and makes it an input once it has changed. So its graph depends on what the
process has seen. Here every number that a tensor is computed with becomes an input, and both graphs end up the same.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_ARITHMETIC = "add", "sub", "mul", "div", "lerp", "gt", "ge", "lt", "le", "clamp", "clamp_min", "clamp_max"
_OPERATORS = "add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv", "gt", "ge", "lt", "le"
# The operations that take a tensor in place of any number. Methods go by their names.
_TAKE_TENSORS = {
    *(getattr(torch, name) for name in _ARITHMETIC),
    *(getattr(operator, name) for name in _OPERATORS),
    *_ARITHMETIC,
    *(f"{name}_" for name in _ARITHMETIC),
}
_OPERAND_KEYWORDS = "other", "weight", "min", "max"


def mark_loss(loss: Tensor) -> Tensor:
    """Stands in a graph to say which tensor is the loss."""
    return loss.clone()


class Operand(NamedTuple):
    """A place in the graph where a Python number meets a tensor."""

    node: fx.Node
    argument: int | str  # a position or a keyword

    @property
    def source(self) -> Any:
        return self.node.args[self.argument] if isinstance(self.argument, int) else self.node.kwargs[self.argument]


class Call(NamedTuple):
    """The arguments of one call, sorted by what is done with them."""

    tensors: Sequence[Tensor]
    numbers: Sequence[float]  # for the operands at `varying`
    fixed: Hashable  # the other numbers that tensors depend on, and the shapes. Each value needs a program of its own.
    outputs: Sequence[Any]  # those that are computed from Python's numbers alone


class TracedGraph:
    """A step's forward pass. `split` computes its Python numbers, and `run` its tensors."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        nodes = list(module.graph.nodes)
        self._on_host = on_host = _nodes_on_host(nodes)
        self.operands = [operand for node in nodes if node not in on_host for operand in _number_operands(node)]
        self.varying = [index for index, operand in enumerate(self.operands) if _is_in(operand.source, on_host)]
        self.has_double_operands = any(_tensor_of(operand.node).dtype == torch.float64 for operand in self.operands)
        self._inputs = [node for node in nodes if node.op == "placeholder" and node not in on_host]
        self._fixed = [node for node in nodes if node in on_host and self._shapes_tensors(node)]
        self._outputs = list(nodes[-1].args[0])
        self._split = self._make_split(nodes)
        self.programs: dict[Hashable, Any] = {}  # those that have been made of it, for any run

    def _shapes_tensors(self, source: fx.Node) -> bool:
        """Whether a Python number is used in a way that a tensor could not stand in for, as an index is."""
        users = (user for user in source.users if user not in self._on_host and user.op != "output")
        as_operand = sum(operand.source is source for operand in self.operands)
        return sum(_count_uses(user, source) for user in users) > as_operand

    def _make_split(self, nodes: list[fx.Node]) -> Callable[..., Any]:
        """Generate the function that returns the fields of a Call."""
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in nodes:
            if node.op == "placeholder":
                copies[node] = graph.placeholder(f"argument_{len(copies)}")
        for node in nodes:
            if node in self._on_host and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        layouts = [
            graph.call_method(method, (copies[node],))
            for node in self._inputs
            for method in ("size", "stride")
            if _has_symbolic_layout(_example(node))
        ]
        tensors = [copies[node] for node in self._inputs]
        numbers = [copies[self.operands[index].source] for index in self.varying]
        fixed = (*(copies[node] for node in self._fixed), *layouts)
        graph.output((tensors, numbers, fixed, [copies[node] for node in self._outputs if node in self._on_host]))
        return fx.GraphModule(self.module, graph).forward

    def split(self, arguments: Sequence[Any]) -> Call:
        return Call(*self._split(*arguments))

    def run(self, call: Call, numbers: Tensor) -> "Forward":
        """Compute the tensors, with each operand taken from `numbers`."""
        interpreter = _Interpreter(self, numbers)
        known: dict[fx.Node, Any] = dict.fromkeys(self._on_host, 0)  # the rest are only operands
        known |= zip(self._fixed, call.fixed, strict=False)  # type: ignore[call-overload]
        known |= zip(self._inputs, call.tensors, strict=True)
        values = interpreter.run(initial_env=known)
        outputs = [value for node, value in zip(self._outputs, values, strict=True) if node not in self._on_host]
        return Forward(outputs, interpreter.loss, interpreter.constants)

    def join(self, call: Call, outputs: Sequence[Any]) -> Sequence[Any]:
        """The graph's outputs, from those of `split` and those of `run`."""
        if not call.outputs:
            return outputs
        from_host, from_device = iter(call.outputs), iter(outputs)
        return [next(from_host if node in self._on_host else from_device) for node in self._outputs]


class Forward(NamedTuple):
    outputs: list[Any]
    loss: Tensor | None
    constants: list[float]  # the value of each operand, apart from the varying ones


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: TracedGraph, numbers: Tensor) -> None:
        super().__init__(graph.module)
        self.extra_traceback = False
        self._numbers = numbers
        self._operands: dict[fx.Node, list[tuple[int, Operand]]] = {}
        for index, operand in enumerate(graph.operands):
            self._operands.setdefault(operand.node, []).append((index, operand))
        self.constants = [0.0] * len(graph.operands)
        self.loss: Tensor | None = None

    def run_node(self, node: fx.Node) -> Any:
        if node not in self._operands:
            value = super().run_node(node)
            if node.target is mark_loss:
                self.loss = value
            return value
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        tensor = _first_tensor(args)
        # Like a Python number, it has no say in the result's type. Among tensors without dimensions it would.
        dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.ndim else tensor.dtype
        for index, operand in self._operands[node]:
            if isinstance(number := arguments[operand.argument], int | float):  # not one that `item` has read
                self.constants[index] = number
                arguments[operand.argument] = self._numbers[index].to(tensor.device, dtype)
        positional = tuple(arguments.pop(position) for position in range(len(args)))
        return getattr(self, node.op)(node.target, positional, arguments)


def _example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, fx.Node) else value


def _first_tensor(values: Sequence[Any]) -> Any:
    return next((value for value in values if isinstance(value, Tensor)), None)


def _tensor_of(node: fx.Node) -> Any:
    """The example of a node's first tensor argument, if it has one."""
    return _first_tensor([_example(argument) for argument in node.args])


def _is_in(value: Any, nodes: set[fx.Node]) -> bool:
    return isinstance(value, fx.Node) and value in nodes


def _count_uses(user: fx.Node, source: fx.Node) -> int:
    used: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), used.append)
    return used.count(source)


def _has_symbolic_layout(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and any(isinstance(size, _SYMBOLS) for size in (*tensor.shape, *tensor.stride()))


def _nodes_on_host(nodes: list[fx.Node]) -> set[fx.Node]:
    """The nodes that hold or compute Python numbers. Dynamo wraps a float in a tensor on its way in and out."""
    found: set[fx.Node] = set()
    for node in nodes:
        is_number = isinstance(_example(node), (*_SYMBOLS, int, float))
        if node.op == "placeholder":
            is_on_host = is_number or bool(node.users and all(user.target == "item" for user in node.users))
        else:
            wraps_output = node.target is torch.scalar_tensor and all(user.op == "output" for user in node.users)
            sources = node.all_input_nodes
            is_on_host = (is_number or wraps_output) and bool(sources) and found.issuperset(sources)
        if is_on_host:
            found.add(node)
    return found


def _number_operands(node: fx.Node) -> list[Operand]:
    if node.op not in ("call_function", "call_method") or node.target not in _TAKE_TENSORS:
        return []
    tensor = _tensor_of(node)
    if tensor is None or not tensor.is_floating_point():
        return []
    places: list[int | str] = [*range(len(node.args)), *(key for key in node.kwargs if key in _OPERAND_KEYWORDS)]
    operands = (Operand(node, place) for place in places)
    return [operand for operand in operands if type(_example(operand.source)) in (int, float, *_SYMBOLS[:2])]
