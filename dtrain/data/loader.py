"""Splits over a map-style Dataset, read through torch's DataLoader."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from dtrain import nests
from dtrain.data.split import Batch, Indexed, Pipeline, Placement
from dtrain.data.workers import Workers
from dtrain.errors import Error

Request = tuple[int, int, list[list[int]]]  # the epoch, a seed, and the samples of each pass of one step


@dataclass
class _Fetcher(Dataset[Any]):
    """Loads the passes of one step."""

    dataset: Any
    pipeline: Pipeline

    def __getitem__(self, request: Request) -> list[Any] | Error:
        epoch, seed, pieces = request
        getattr(self.dataset, "set_epoch", lambda _: None)(epoch)
        try:
            return [self.pipeline.collated(self.dataset, rows, seed) for rows in pieces]
        except Error as error:  # raised in a worker, it would reach the user inside a traceback
            return error


@dataclass
class _Requests:
    """The loader's sampler. It is pointed at each new epoch, so that the workers can stay."""

    pending: Iterator[Request] = field(default_factory=lambda: iter(()))

    def __iter__(self) -> Iterator[Request]:
        return self.pending


def _unchanged(passes: Any) -> Any:
    return passes


class DatasetSplit(Indexed):
    def __init__(self, dataset: Any, training: bool, pipeline: Pipeline) -> None:
        super().__init__(training, pipeline)
        self.dataset, self.num_total = dataset, len(dataset)
        self._fetcher = _Fetcher(dataset, Pipeline(pipeline.transform, pipeline.collate))
        self._requests = _Requests()
        self._loader: DataLoader[Any] | None = None
        self._workers = Workers()

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        batching, rows = self.plan(epoch)
        steps = range(position // batching.size, len(batching))
        seed = self.sample_seed(epoch)

        def pieces(step: int) -> list[list[int]]:
            start, end = batching.span(step)
            return [rows[start + a : start + b].tolist() for a, b in self.cuts(end - start)]

        loaded = self._load((epoch, seed, pieces(step)) for step in steps)
        try:
            for step in steps:
                start, end = batching.span(step)
                if isinstance(fetched := next(loaded), Error):
                    raise fetched
                passes = zip(fetched, pieces(step), strict=True)
                ready = [(self.finished(inputs, piece, epoch), len(piece)) for inputs, piece in passes]
                yield Batch(ready, end - start, end == batching.total)
        finally:
            loaded.close()

    def _load(self, requests: Iterator[Request]) -> Generator[Any, None, None]:
        placement = self.placement
        if not placement.workers:
            loaded = (self._fetcher[request] for request in requests)
            yield from _copied_ahead(loaded, placement.device)
            return
        if self._loader is None:
            self._loader = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._requests,
                collate_fn=_unchanged,
                num_workers=placement.workers,
                persistent_workers=True,
                pin_memory=placement.device.type == "cuda",
                generator=torch.Generator(),  # or it would draw from training's stream
            )
        self._requests.pending = requests
        yield from _copied_ahead(self._workers.iterate(self._loader), placement.device)

    def peek(self) -> Any:
        placement, self.placement = self.placement, replace(self.placement, workers=0)
        try:
            return super().peek()
        finally:
            self.placement = placement

    def connect(self, placement: Placement) -> None:
        self.close()
        super().connect(placement)

    def close(self) -> None:
        self._loader = None
        self._workers.close()


def _copied_ahead(loaded: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """On CUDA, copy on a stream of its own, beside the compute that is still queued for the step before."""
    if device.type != "cuda":
        yield from loaded
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for passes in loaded:
        with torch.cuda.stream(copying):
            passes = nests.map_tensors(lambda tensor: tensor.to(device, non_blocking=True), passes)
        computing.wait_stream(copying)
        for tensor in nests.tensors(passes):
            tensor.record_stream(computing)
        yield passes
