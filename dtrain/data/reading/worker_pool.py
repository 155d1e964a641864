"""WorkerPool: loading the steps of a map-style split in the workers of a torch DataLoader."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dtrain.data.reading.packing import Packed
from dtrain.data.reading.pipeline import Pass
from dtrain.data.reading.workers import WorkerProcesses, start_method
from dtrain.errors import Error
from dtrain.utils import nests

# A worker loads quick, small steps in bundles, up to these limits, which spreads the cost of handing them over.
BUNDLE_SECONDS = 0.01
BUNDLE_BYTES = 1 << 21
BUNDLE_STEPS = 16


class Loader(Protocol):
    """The part of `StepLoader` that a worker uses."""

    dataset: Any

    def load(self, request: Any) -> list[Pass]: ...

    def after_worker_init(self, worker_id: int) -> None: ...


class WorkerPool:
    """Calls `loader.load(request)` in worker processes, and gives the results in the order of the requests."""

    def __init__(self) -> None:
        self._sampler = _BundleSampler()
        self._data_loader: DataLoader[Any] | None = None
        self._processes = WorkerProcesses()

    @property
    def is_open(self) -> bool:
        return self._data_loader is not None

    def open(self, loader: Loader, num_workers: int, pin_memory: bool, options: Mapping[str, Any]) -> None:
        """Set up the workers, which `load` starts. The `options` are those of the user's DataLoader."""
        options = dict(options)
        options["worker_init_fn"] = partial(_init_worker, options.get("worker_init_fn"))
        options["multiprocessing_context"] = start_method(options.get("multiprocessing_context"))
        self._data_loader = DataLoader(
            _BundleDataset(loader),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=Packed,
            num_workers=num_workers,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # or it would draw from training's stream
            **options,
        )

    def load(self, requests: Iterator[Any]) -> Iterator[list[Pass]]:
        """Yield the passes of each requested step."""
        assert self._data_loader is not None
        self._sampler.requests = requests
        for result in self._processes.iterate(self._data_loader):
            if isinstance(result, Error):
                raise result
            steps, self._sampler.bundle_size = result
            yield from steps

    def close(self) -> None:
        self._data_loader = None
        self._processes.close()


class _BundleSampler:
    """The DataLoader's sampler, which gives bundles of requests. Each epoch sets new ones, so that workers can stay."""

    def __init__(self) -> None:
        self.requests: Iterator[Any] = iter(())
        self.bundle_size = 1

    def __iter__(self) -> Iterator[list[Any]]:
        while bundle := list(islice(self.requests, self.bundle_size)):
            yield bundle


class _BundleDataset(Dataset[Any]):
    """The DataLoader's dataset, which maps a bundle of requests to their steps and the best size for later bundles."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __getitem__(self, requests: list[Any]) -> tuple[list[list[Pass]], int] | Error:
        start = perf_counter()
        try:
            steps = list(self._load(requests))
        except Error as error:  # raised in a worker, it would reach the user inside a traceback
            return error
        tensors = (tensor for collated, _ in steps[0] for tensor in nests.tensors(collated))
        step_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        step_seconds = (perf_counter() - start) / len(steps)
        bundle_size = min(BUNDLE_SECONDS / step_seconds, BUNDLE_BYTES / (step_bytes + 1), BUNDLE_STEPS)
        return steps, max(1, int(bundle_size))

    def _load(self, requests: list[Any]) -> Iterator[list[Pass]]:
        """Load the steps in a generator, where a user's StopIteration becomes an error, and so ends no epoch."""
        for request in requests:
            yield self.loader.load(request)


def _init_worker(worker_init_fn: Callable[[int], Any] | None, worker_id: int) -> None:
    """Have `get_worker_info().dataset` be the user's own dataset, and call their `worker_init_fn`."""
    info: Any = get_worker_info()
    loader = info.dataset.loader
    object.__setattr__(info, "dataset", loader.dataset)  # the object is frozen
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
        loader.after_worker_init(worker_id)
