"""Large matrix products through oneDNN, which on AMD's processors is twice as fast as torch's choice, MKL.

Both compute in float32, so only the order of the additions differs. oneDNN compiles a kernel for each shape and keeps
it, with megabytes of scratch space, so it gets only the shapes of the first step, and not all that the data may bring.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.config.opt import Opt
from dtrain.utils import private

Shape = tuple[int, int, int]  # (m, k, n), of an m by k matrix times a k by n

MIN_MULTIPLY_ADDS = 6_000_000  # a call to oneDNN costs what it saves on fewer
MIN_SIDE = 8
MIN_COLUMNS_TO_COPY = 256  # of the product, if its left matrix has to be made contiguous first
_NO_CONTEXT = nullcontext()


def is_applicable(ctx: Opt, device: torch.device) -> bool:
    """Whether the setting `matmul` has any effect with these settings, on this device."""
    return device.type == "cpu" and ctx.precision in ("fp32", "tf32")


def is_preferred(matmul: str) -> bool:
    """Whether this value of the setting means oneDNN here. It never does if torch's private names are gone."""
    try:
        cpu = torch.cpu.get_capabilities()
        is_amd_with_avx512 = bool(cpu.get("sse4a") and cpu.get("avx512_f"))  # only AMD has the first
        requested = is_amd_with_avx512 if matmul == "auto" else matmul == "onednn"
        if not (torch.backends.mkldnn.is_available() and requested):
            return False
        with recording_shapes(set()):  # raises if the kernels cannot be replaced
            return True
    except (private.Unsupported, AttributeError, RuntimeError, TypeError):
        return False


class Router:
    """Learns from a first step which shapes go to oneDNN, and routes them there until it is closed.

    The shapes are saved, so a step takes the same kernels however it is resumed. They are kept for each partition of
    the batch, which is the number of ranks and of passes. `passes` returns the present one.
    """

    def __init__(self, enabled: bool, cluster: Cluster, passes: Callable[[], int]) -> None:
        self.enabled = all(cluster.all_gather(enabled))
        self._cluster = cluster
        self._passes = passes
        self._shapes: dict[str, list[Shape]] = {}  # by partition
        self._routed_partition = ""  # the one whose shapes go to oneDNN now, if any
        self._routing = ExitStack()

    def around_step(self) -> AbstractContextManager[None]:
        """A context for each step. The first one with a new partition records the shapes for those after it."""
        if self.enabled and self._routed_partition != self._partition():
            return self._switching_partition()
        return _NO_CONTEXT

    def _partition(self) -> str:
        return f"{self._cluster.size}x{self._passes()}"

    @contextmanager
    def _switching_partition(self) -> Iterator[None]:
        """Route the present partition's shapes: at once if they are known, and else after this step has shown them."""
        self._route()
        if self._routed_partition:
            yield
            return
        shapes: set[Shape] = set()
        with recording_shapes(shapes):
            yield
        self._shapes = self._shapes | {self._partition(): sorted(shapes.union(*self._cluster.all_gather(shapes)))}
        self._route()

    def _route(self) -> None:
        """Send the present partition's shapes to oneDNN, if they are known, and no others."""
        self.close()
        partition = self._partition()
        self._routed_partition = partition if partition in self._shapes else ""
        if self.enabled and self._routed_partition:
            self._routing.enter_context(through_onednn(self._shapes[partition]))

    def state_dict(self) -> dict[str, list[Shape]]:
        return self._shapes

    def load_state_dict(self, shapes: dict[str, list[Shape]]) -> None:
        self._shapes = shapes
        self._route()

    def close(self) -> None:
        """Put torch's kernels back."""
        self._routing.close()


@contextmanager
def recording_shapes(shapes: set[Shape]) -> Iterator[None]:
    """Add to `shapes` those of the products inside that oneDNN would gain on. torch's kernels still compute them."""

    def record(shape: Shape, left: Tensor) -> bool:
        if is_large(shape) and (left.is_contiguous() or shape[2] >= MIN_COLUMNS_TO_COPY):
            shapes.add(shape)
        return False

    with _replaced_kernels(record):
        yield


@contextmanager
def through_onednn(shapes: Iterable[Shape]) -> Iterator[None]:
    """Compute the products of these shapes with oneDNN."""
    routed = set(shapes)
    if not routed:
        yield
        return
    with _replaced_kernels(lambda shape, _: shape in routed):
        yield


def is_large(shape: Shape) -> bool:
    m, k, n = shape
    return m * k * n >= MIN_MULTIPLY_ADDS and min(shape) >= MIN_SIDE


def shape_if_routable(left: Tensor, right: Tensor) -> Shape | None:
    """The shape of a product, unless oneDNN cannot take its matrices."""
    left_shape = left.shape
    right_shape = right.shape
    is_routable = (
        len(left_shape) == len(right_shape) == 2
        and left_shape[1] == right_shape[0]
        and left.dtype is right.dtype is torch.float32
        and right.stride() in ((right_shape[1], 1), (1, right_shape[0]))  # dense, by rows or by columns
    )
    return (left_shape[0], left_shape[1], right_shape[1]) if is_routable else None


def is_row(bias: Tensor, right: Tensor) -> bool:
    return bias.shape == right.shape[1:] and bias.dtype is right.dtype and bias.is_contiguous()


@contextmanager
def _replaced_kernels(should_route: Callable[[Shape, Tensor], bool]) -> Iterator[None]:
    """Replace torch's CPU kernels of mm and addmm with ones that call oneDNN if `should_route(shape, left)`.

    They lie below autograd, so gradients and transforms work as before.
    """
    linear = private.onednn_linear()

    def uses_onednn(left: Tensor, right: Tensor) -> bool:
        shape = shape_if_routable(left, right)
        return shape is not None and should_route(shape, left)

    # torch's own kernels remain as the forms that take `out`.
    def mm(left: Tensor, right: Tensor) -> Tensor:
        if uses_onednn(left, right):
            return linear(left, right.T, None, "none", (), "")
        return torch.mm(left, right, out=left.new_empty(0))

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
        if uses_onednn(left, right) and not factors and is_row(bias, right):
            return linear(left, right.T, bias, "none", (), "")
        return torch.addmm(bias, left, right, **factors, out=left.new_empty(0))

    with private.temporary_kernels() as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced
            library.impl("mm", mm, "CPU")
            library.impl("addmm", addmm, "CPU")
        yield
