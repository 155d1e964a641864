"""What a rank decodes, sends and holds, by the number of ranks: python -m benchmarks.ranks [2 4 8]

Each number is one job with a tiny model. Nothing is timed, so a busy machine gives the same counts. Bytes are those
that a rank hands to torch.distributed, or gets from it. What Gloo or NCCL then pass around is not counted.
"""

import gc
import json
import subprocess
import sys
import tempfile
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import mode
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import IterableDataset

import dtrain as dt
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.cluster.distributed import Distributed
from dtrain.engine.loop import Loop
from dtrain.engine.step import StepRunner
from dtrain.utils.text_table import text_table

BATCH = 64
WIDTH = 64
DEPTH = 6
STEPS = 6  # in an epoch
FROZEN_BYTES = 32 << 20

Counts = dict[str, int]
tally = Counter[str]()  # of this process


def sample(index: int) -> Tensor:
    return torch.full((1 + index % 7, WIDTH), index / 1000)


def decode(value: Any) -> Any:
    tally["decoded"] += 1
    return value


class Files:
    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitem__(self, index: int) -> Tensor:
        return decode(sample(index))


class Records(IterableDataset[Tensor]):
    def __iter__(self) -> Iterator[Tensor]:
        return map(sample, range(STEPS * BATCH))


class DecodedRecords(Records):
    def __iter__(self) -> Iterator[Tensor]:
        return map(decode, super().__iter__())


SOURCES: dict[str, Callable[[], dict[str, Any]]] = {
    "a Dataset": lambda: {"train": Files()},
    "a Dataset with length": lambda: {"train": Files(), "length": len},
    "a stream, in transform": lambda: {"train": Records(), "transform": decode},
    "a stream with length, in transform": lambda: {"train": Records(), "transform": decode, "length": len},
    "a stream, in its iterator": lambda: {"train": DecodedRecords()},
}


class App(dt.Estimator):
    class Settings(dt.Settings):
        source: str = "a Dataset"
        frozen_bytes: int = 4
        batch_size: int = BATCH
        max_ep: int = 2
        device: str = "cpu"

    def build_data(self) -> dt.data.Data:
        return dt.data.Data(**SOURCES[self.ctx.source](), collate=self.means)

    @staticmethod
    def means(samples: list[Tensor]) -> Tensor:
        return torch.stack([rows.mean(0) for rows in samples])

    def build_model(self) -> nn.Module:
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
        model.frozen = nn.Parameter(torch.ones(self.ctx.frozen_bytes // 4), requires_grad=False)
        return model

    def step(self, batch: Tensor) -> Tensor:
        return self.model(batch).square().mean()


# By torch.distributed's function, the bytes that a call sends and receives.
TRAFFIC: dict[str, Callable[..., tuple[int, int]]] = {
    "all_reduce": lambda tensor, *_: (tensor.nbytes, tensor.nbytes),
    "all_gather": lambda parts, tensor, *_: (tensor.nbytes, tensor.nbytes * len(parts)),
    "all_to_all_single": lambda received, sent, *_: (sent.nbytes, received.nbytes),
    "broadcast": lambda tensor, source, *_: (tensor.nbytes, 0) if source == dt.rank() else (0, tensor.nbytes),
    "isend": lambda tensor, *_: (tensor.nbytes, 0),
    "recv": lambda tensor, *_: (0, tensor.nbytes),
}


def noting(owner: Any, name: str, count: Callable[..., Counts]) -> Any:
    """A patch that adds to the tally what `count` makes of each call's arguments."""
    function = getattr(owner, name)

    def noted(*args: Any, **kwargs: Any) -> Any:
        tally.update(count(*args))
        return function(*args, **kwargs)

    return patch.object(owner, name, noted)


@contextmanager
def counting_traffic() -> Iterator[None]:
    with ExitStack() as patches:
        for name, sizes in TRAFFIC.items():

            def count(*args: Any, sizes: Any = sizes) -> Counts:
                sent, received = sizes(*args)
                return {"sent": sent, "received": received}

            patches.enter_context(noting(dist, name, count))
        patches.enter_context(noting(Distributed, "all_gather", lambda *_: {"host all-gathers": 1}))
        yield


@contextmanager
def calls_of(owner: Any, name: str) -> Iterator[list[Counter[str]]]:
    """Yield a list that gets what each call of a method has added to the tally."""
    method = getattr(owner, name)
    calls: list[Counter[str]] = []

    def counted(*args: Any, **kwargs: Any) -> Any:
        before = tally.copy()
        result = method(*args, **kwargs)
        calls.append(tally - before)
        return result

    with patch.object(owner, name, counted):
        yield calls


def traffic(title: str, counts: Counter[str]) -> Counts:
    return {f"{title}: {key}": counts[key] for key in ("sent", "received", "host all-gathers")}


def count_decoding(source: str) -> Counts:
    """The samples that a usual step decodes. A few read more, to test that the batch may be divided."""
    after_steps = []

    class Note(dt.Hook):
        def post_step(self, trainer: dt.Trainer) -> None:
            after_steps.append(tally["decoded"])

    with patch.object(App, "build_hooks", lambda _: [Note()]):
        dt.train(App, source=source)
    return {f"decoded in a step, of {source}": mode(later - earlier for earlier, later in pairwise(after_steps))}


def count_training(title: str, **settings: Any) -> Counts:
    with (
        calls_of(StepRunner, "run") as steps,
        calls_of(Checkpointer, "save") as saves,
        calls_of(Loop, "_reduce_metrics") as metrics,
        calls_of(Loop, "_agree") as agreements,
    ):
        dt.train(App, **settings)
    counts = traffic(f"{title}step", steps[-1]) | traffic(f"{title}save", next(filter(None, reversed(saves))))
    if title:
        return counts
    # The clock decides how many steps a sync point covers, and when it compares the weights. So take the least.
    least = [min(filter(None, calls), key=lambda call: call["received"]) for calls in (metrics, agreements)]
    return counts | traffic("sync point", sum(least, Counter()))


def tensor_bytes() -> int:
    """The memory of this process's tensors. Of a sharded one, that of its own rows."""
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) in (Tensor, nn.Parameter)]
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def count_start(title: str, **settings: Any) -> Counts:
    """What a start of the model with a large frozen tensor takes, up to its first step."""
    counts: Counts = {}

    class Note(dt.Hook):
        def pre_step(self, trainer: dt.Trainer) -> None:
            if not counts:
                profiler.stop()
                events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
                tensors_peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
                counts[f"{title}: peak held"] = tensors_peak + tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                counts[f"{title}: held afterwards"] = tensor_bytes() - held_before
                counts.update(traffic(title, tally - before))

    held_before = tensor_bytes()
    before = tally.copy()
    profiler: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with patch.object(App, "build_hooks", lambda _: [Note()]):
        tracemalloc.start()
        profiler.start()
        dt.train(App, frozen_bytes=FROZEN_BYTES, **settings)
    return counts


def count_held(title: str, **settings: Any) -> Counts:
    """The tensors that a rank holds after a step."""
    held = []

    class Note(dt.Hook):
        def post_step(self, trainer: dt.Trainer) -> None:
            if trainer.step == STEPS - 1:
                held.append(tensor_bytes())

    before = tensor_bytes()
    with patch.object(App, "build_hooks", lambda _: [Note()]):
        dt.train(App, max_ep=1, **settings)
    return {f"{title}step: held": held[0] - before}


def work() -> None:
    """Make every count on this rank, and write them to RANK.json."""
    counts: Counts = {}
    with dt.ctx(debug={"level": "ERROR"}), counting_traffic():
        for source in SOURCES:
            counts |= count_decoding(source)
        for title, shard in (("", False), ("sharded ", True)):
            counts |= count_training(title, shard=shard) | count_held(title, shard=shard)
        dt.train(App, frozen_bytes=FROZEN_BYTES, model_dir="large", max_ep=1)
        counts |= count_start("resume", model_dir="large", max_ep=2)
        counts |= count_start("init_from", init_from="large", max_ep=1)
    Path(f"{dt.rank()}.json").write_text(json.dumps(counts))


def run_job(size: int) -> list[Counts]:
    """Each rank's counts, from one job."""
    with tempfile.TemporaryDirectory() as folder:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]
        command = [sys.executable, *torchrun, __file__, "work"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]


def main(sizes: list[int]) -> None:
    jobs = [run_job(size) for size in sizes]
    print(f"A batch of {BATCH}, and {DEPTH * (WIDTH + 1) * WIDTH * 4:,} bytes of trained weights.", end=" ")
    print(f"A resume and init_from have {FROZEN_BYTES:,} frozen ones too. Each cell: the chief / the last rank.")
    rows = ([name, *(f"{job[0][name]:,} / {job[-1][name]:,}" for job in jobs)] for name in jobs[0][0])
    print(text_table(["", *(f"{size} ranks" for size in sizes)], rows))


if __name__ == "__main__":
    if sys.argv[1:] == ["work"]:
        work()
    else:
        main([int(size) for size in sys.argv[1:]] or [2, 4, 8])
