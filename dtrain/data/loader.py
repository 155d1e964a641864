"""Splits over a map-style Dataset, read here or in the workers of a torch DataLoader."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from dtrain import nests
from dtrain.data import datasets
from dtrain.data.indexed import Indexed
from dtrain.data.order import Plan, Share
from dtrain.data.pipeline import Pass, Pipeline, SampleReader
from dtrain.data.sampler import set_epoch
from dtrain.data.split import Batch, Placement
from dtrain.data.workers import Workers, start_method
from dtrain.errors import Error


class _Request(NamedTuple):
    """For this rank's part of one step."""

    epoch: int
    seed: int
    rows: list[int]
    share: Share


class _Fetcher(Dataset[Any]):
    """Loads the passes of one step."""

    def __init__(self, dataset: Any, pipeline: Pipeline) -> None:
        self._dataset, self._reader = dataset, SampleReader(pipeline)

    def __getitem__(self, request: _Request) -> list[Pass] | Error:
        set_epoch(request.epoch, self._dataset)
        try:
            return self._reader.passes(self._dataset, request.rows, request.seed, request.share)
        except Error as error:  # raised in a worker, it would reach the user inside a traceback
            return error


@dataclass
class _Requests:
    """The loader's sampler. It is pointed at each new epoch, so that the workers can stay."""

    pending: Iterator[_Request] = field(default_factory=lambda: iter(()))

    def __iter__(self) -> Iterator[_Request]:
        return self.pending


class DatasetSplit(Indexed):
    def __init__(self, dataset: Any, training: bool, pipeline: Pipeline) -> None:
        super().__init__(len(dataset), training, pipeline)
        self.dataset = dataset
        self.worker_options: dict[str, Any] = {}  # those of the user's DataLoader
        self._fetcher = _Fetcher(dataset, pipeline)
        self._requests = _Requests()
        self._loader: DataLoader[Any] | None = None
        self._workers = Workers()

    def _batches(self, plan: Plan, first: int, epoch: int, peeking: bool = False) -> Generator[Batch, None, None]:
        steps, seed, share = range(first, len(plan)), self.sample_seed(epoch), self.share(plan.usual)
        requests = (_Request(epoch, seed, plan[step].tolist(), share) for step in steps)
        here = peeking or not self.placement.workers
        loaded = (self._fetcher[request] for request in requests) if here else self._in_workers(requests)
        with closing(_copied_ahead(loaded, self.placement.device)) as arriving:
            for step, passes in zip(steps, arriving, strict=False):
                if isinstance(passes, Error):
                    raise passes
                ready = [(self.finished(inputs, rows, epoch), len(rows)) for inputs, rows in passes]
                yield Batch(ready, len(plan[step]), step == steps[-1])

    def _in_workers(self, requests: Iterator[_Request]) -> Iterator[Any]:
        if self._loader is None:
            options = dict(self.worker_options)
            options["multiprocessing_context"] = start_method(options.get("multiprocessing_context"))
            self._loader = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._requests,
                collate_fn=datasets.unchanged,
                num_workers=self.placement.workers,
                persistent_workers=True,
                pin_memory=self.placement.device.type == "cuda",
                generator=torch.Generator(),  # or it would draw from training's stream
                **options,
            )
        self._requests.pending = requests
        return self._workers.iterate(self._loader)

    def _content(self) -> str:
        return datasets.fingerprint_of(self.dataset)

    def connect(self, placement: Placement) -> None:
        self.close()
        super().connect(placement)

    def close(self) -> None:
        self._loader = None
        self._workers.close()


def _copied_ahead(loaded: Iterator[Any], device: torch.device) -> Generator[Any, None, None]:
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
