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

LEAST_WORK = 6_000_000  # multiply-adds. A call to oneDNN costs what it saves on fewer.
LEAST_SIDE = 8
LEAST_COLUMNS = 256  # for a left side that has to be copied first
_NOTHING = nullcontext()


def applies(ctx: Opt, device: torch.device) -> bool:
    return device.type == "cpu" and not ctx.compile and ctx.precision in ("fp32", "tf32")


def preferred(matmul: str) -> bool:
    """Whether this value of the setting means oneDNN here. It never does if torch's private names are gone."""
    try:
        cpu = torch.cpu.get_capabilities()
        suits = bool(cpu.get("sse4a") and cpu.get("avx512_f"))  # only AMD has the first
        wanted = torch.backends.mkldnn.is_available() and (suits if matmul == "auto" else matmul == "onednn")
        with noted(set()) if wanted else _NOTHING:
            return wanted
    except (private.Unsupported, AttributeError, RuntimeError, TypeError):
        return False


class Router:
    """Owns the shapes that go to oneDNN. They are saved, so a step takes the same kernels however it is resumed."""

    def __init__(self, wanted: bool, cluster: Cluster, ctx: Callable[[], Opt]) -> None:
        self._wanted, self._cluster, self._ctx = all(cluster.exchange(wanted)), cluster, ctx
        self._routing = ExitStack()
        self.load_state_dict({})

    def around_step(self) -> AbstractContextManager[None]:
        """The first step shows the shapes for those after it. So does the first whose batch is cut another way."""
        return self._deciding() if self._wanted and self._routed != self._cut() else _NOTHING

    def _cut(self) -> str:
        return f"{self._cluster.size}x{self._ctx().accumulate}"

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        self.load_state_dict(self._shapes)
        if self._routed:
            yield
            return
        with noted(shapes := set[Shape]()):
            yield
        self.load_state_dict(self._shapes | {self._cut(): sorted(shapes.union(*self._cluster.exchange(shapes)))})

    def state_dict(self) -> dict[str, list[Shape]]:
        return self._shapes

    def load_state_dict(self, shapes: dict[str, list[Shape]]) -> None:
        self.close()
        self._shapes, self._routed = shapes, self._cut() if self._cut() in shapes else ""
        if self._wanted and self._routed:
            self._routing.enter_context(through_onednn(shapes[self._routed]))

    def close(self) -> None:
        self._routing.close()


@contextmanager
def noted(shapes: set[Shape]) -> Iterator[None]:
    """Add the shapes of the products inside that oneDNN would gain on."""

    def note(shape: Shape, left: Tensor) -> bool:
        m, k, n = shape
        if m * k * n >= LEAST_WORK and min(shape) >= LEAST_SIDE and (left.is_contiguous() or n >= LEAST_COLUMNS):
            shapes.add(shape)
        return False

    with _routed(note):
        yield


@contextmanager
def through_onednn(shapes: Iterable[Shape]) -> Iterator[None]:
    chosen = set(shapes)
    with _routed(lambda shape, _: shape in chosen) if chosen else nullcontext():
        yield


@contextmanager
def _routed(chosen: Callable[[Shape, Tensor], bool]) -> Iterator[None]:
    """Stand in for torch's two kernels. They lie below autograd, so gradients and transforms work as before."""
    linear = private.onednn_linear()

    def takes(left: Tensor, right: Tensor) -> bool:
        a, b = left.shape, right.shape
        return (
            len(a) == len(b) == 2
            and a[1] == b[0]
            and left.dtype is right.dtype is torch.float32
            and chosen((a[0], a[1], b[1]), left)
            and right.stride() in ((b[1], 1), (1, b[0]))
        )

    # torch's own kernels remain as the forms that take `out`.
    def mm(left: Tensor, right: Tensor) -> Tensor:
        if takes(left, right):
            return linear(left, right.T, None, "none", (), "")
        return torch.mm(left, right, out=left.new_empty(0))

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
        if takes(left, right) and not factors and bias.shape == right.shape[1:] and bias.dtype is left.dtype:
            return linear(left, right.T, bias.contiguous(), "none", (), "")
        return torch.addmm(bias, left, right, **factors, out=left.new_empty(0))

    with private.temporary_kernels() as library:
        with warnings.catch_warnings(action="ignore"):  # torch remarks on any kernel that is replaced
            library.impl("mm", mm, "CPU")
            library.impl("addmm", addmm, "CPU")
        yield
