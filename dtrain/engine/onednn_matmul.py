"""Large matrix products through oneDNN, which on AMD's processors is twice as fast as torch's choice, MKL.

Both compute in float32, so only the order of the additions differs. oneDNN compiles a kernel for each shape and keeps
it, with megabytes of scratch space, so it gets only the shapes of the first step, and not all that the data may bring.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.progress import Progress

Shape = tuple[int, int, int]  # (m, k, n), of an m by k matrix times a k by n

LEAST_WORK = 6_000_000  # multiply-adds. A call to oneDNN costs what it saves on fewer.
LEAST_SIDE = 8
LEAST_COLUMNS = 256  # for a left side that has to be copied first


def preferred(matmul: str) -> bool:
    """Whether this value of the setting means oneDNN here."""
    cpu = torch.cpu.get_capabilities()
    suits = bool(cpu.get("sse4a") and cpu.get("avx512_f"))  # only AMD has the first
    return torch.backends.mkldnn.is_available() and (suits if matmul == "auto" else matmul == "onednn")


class Products:
    """The shapes are part of a run's progress, so each step takes the same kernels however often it is resumed."""

    def __init__(self, wanted: bool, cluster: Cluster, accumulate: int) -> None:
        self._cluster, self._routing = cluster, ExitStack()
        self._wanted = self.undecided = all(cluster.exchange(wanted))
        self._cut = f"{cluster.size}x{accumulate}"  # a batch that is cut otherwise has other shapes

    def follow(self, progress: Progress) -> None:
        self.close()
        if self._wanted:
            self.undecided = self._cut not in progress.products
            self._routing.enter_context(through_onednn(progress.products.get(self._cut, ())))

    @contextmanager
    def deciding(self, progress: Progress) -> Iterator[None]:
        """Around one step, on every rank. The steps after it take oneDNN for the shapes that it had."""
        with noted(shapes := set[Shape]()):
            yield
        progress.products[self._cut] = sorted(shapes.union(*self._cluster.exchange(shapes)))
        self.follow(progress)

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
    linear = torch.ops.mkldnn._linear_pointwise.default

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

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch remarks on any kernel that is replaced
            library.impl("mm", mm, "CPU")
            library.impl("addmm", addmm, "CPU")
        yield
