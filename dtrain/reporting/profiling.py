"""Where a step's time goes: by phase, by layer and by operator."""

import csv
import gzip
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from dtrain.cluster.local import Cluster
from dtrain.estimator import Estimator
from dtrain.utils import regions
from dtrain.utils.files import refuse_foreign, writing
from dtrain.utils.spreadsheet import inert
from dtrain.utils.text_table import text_table

PHASES = ("data", "forward", "backward", "exchange", "optimizer")
_LAYER = "layer "
_ADVICE = {
    "data": "the data loader. Raise num_workers, or hold the data as tensors",
    "exchange": "the gradient exchange. Try a larger batch or fp16_allreduce",
    "optimizer": "the optimizer. Try a larger batch",
    "other": "what lies outside the step, such as hooks",
}


@dataclass(frozen=True)
class Profile:
    """Where a step's time goes on rank 0, as `Trainer.profile` returns it. Printed, it is the report.

    `phases`, `regions` (those of `dt.region`), `layers` and `operators` give seconds a step by name, and `memory` the
    bytes that each operator allocates. All but `phases` begin with the largest. They are means over `steps` steps.
    `work` has each rank's seconds a step, less its exchange. profile.csv and the traces are in `folder`.
    """

    steps: int
    phases: dict[str, float]
    regions: dict[str, float]
    layers: dict[str, float]  # forward and backward, without their sub-layers
    operators: dict[str, float]
    memory: dict[str, float]
    folder: Path
    work: tuple[float, ...] = ()

    @property
    def bottleneck(self) -> str:
        """A phase, or the name of the slowest layer if the model takes the most time."""
        rest = {phase: seconds for phase, seconds in self.phases.items() if phase in _ADVICE}
        slowest = max(rest, key=lambda phase: rest[phase])
        in_model = self.phases["forward"] + self.phases["backward"] > rest[slowest]
        return next(iter(self.layers), "model") if in_model else slowest

    def __str__(self) -> str:
        total = sum(self.phases.values())

        def times(title: str, seconds: dict[str, float]) -> list[str]:
            rows = [(name, f"{s * 1e3:.3f}", f"{s / total:.0%}") for name, s in list(seconds.items())[:8]]
            return [text_table((title, "ms a step", "share"), rows), ""] if rows else []

        memory = [(name, f"{size / 1e6:.2f}") for name, size in list(self.memory.items())[:5]]
        return "\n".join(
            [
                *times("phase", self.phases),
                *times("region", self.regions),
                *times("layer", self.layers),
                *times("operator", self.operators),
                text_table(("operator", "MB allocated"), memory),
                "",
                f"A step takes {total * 1e3:.2f} ms under the profiler, over {self.steps} steps.",
                f"The bottleneck is {self._cause(total)}.",
                f"profile.csv and a Chrome trace per rank are in {self.folder}",
            ]
        )

    def _cause(self, total: float) -> str:
        name, slowest = self.bottleneck, max(self.work)
        if name == "exchange" and slowest - self.work[0] > self.phases[name] / 2:
            return (
                f"rank {self.work.index(slowest)}, which works for {slowest * 1e3:.1f} ms a step against rank 0's"
                f" {self.work[0] * 1e3:.1f}. profile.csv has its figures"
            )
        if name not in self.layers:
            return _ADVICE.get(name, "the model")
        share = self.layers[name] / total
        if share < 0.15:
            return f"the model as a whole: no layer takes more than {share:.0%} of a step"
        return f"the model, and in it {name} ({share:.0%} of a step)"


class Profiler:
    """Records from its construction until `finish` or `close`. It changes nothing that a step computes."""

    def __init__(self, estimator: Estimator, cluster: Cluster) -> None:
        self._estimator, self._cluster, self._first = estimator, cluster, estimator.progress.step
        self._seconds: Counter[str] = Counter()
        self._stack = ExitStack()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler logs each start and stop
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (estimator.device.type == "cuda")]
        older = torch.empty(1)
        self._torch = self._stack.enter_context(torch.profiler.profile(activities=activities, profile_memory=True))
        with _stderr_muted():  # torch warns of the first tensor that is freed but was made before it began to look
            del older
        if not estimator.ctx.compile:  # a compiled model has no layers, and hooks would make it compile again
            self._mark_layers()
        regions.marker = self._timed
        self._stack.callback(setattr, regions, "marker", None)
        self._began = self._now()

    def _now(self) -> float:
        if self._estimator.device.type != "cpu":
            torch.accelerator.synchronize(self._estimator.device)
        return perf_counter()

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        with record_function(name):
            start = self._now()
            try:
                yield
            finally:
                self._seconds[name] += self._now() - start  # type: ignore[assignment]

    def _mark_layers(self) -> None:
        open_: list[Any] = []

        def enter(label: str, *_: Any) -> None:
            open_.append(record_function(_LAYER + label).__enter__())

        for name, layer in self._estimator.model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                label = f"{name or 'model'} ({type(layer).__name__})"
                self._stack.enter_context(layer.register_forward_pre_hook(partial(enter, label)))
                leave = layer.register_forward_hook(lambda *_: open_.pop().__exit__(None, None, None), always_call=True)
                self._stack.enter_context(leave)

    def close(self) -> None:
        self._stack.close()

    def finish(self, folder: Path) -> Profile:
        """Every rank calls this. The chief writes the files."""
        elapsed, cluster = self._now() - self._began, self._cluster
        self.close()
        steps, gpu = self._estimator.progress.step - self._first, self._estimator.device.type == "cuda"
        operators = [
            event for event in self._torch.key_averages() if "::" in event.key and "autograd::" not in event.key
        ]
        phases = {phase: self._seconds[phase] / steps for phase in PHASES}

        def per_step(values: dict[str, Any], unit: float = 1) -> dict[str, float]:
            return {name: value * unit / steps for name, value in Counter(values).most_common() if value > 0}

        own = Profile(
            steps,
            phases | {"other": max(0.0, elapsed / steps - sum(phases.values()))},
            per_step({name: seconds for name, seconds in self._seconds.items() if name not in PHASES}),
            per_step(_by_layer(self._torch.events(), gpu), 1e-6),
            per_step({e.key: e.self_device_time_total if gpu else e.self_cpu_time_total for e in operators}, 1e-6),
            per_step({e.key: e.self_device_memory_usage if gpu else e.self_cpu_memory_usage for e in operators}),
            folder,
        )
        with tempfile.TemporaryDirectory() as scratch:
            self._torch.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
            ranks = cluster.exchange((own, gzip.compress(trace.read_bytes(), 1)))
        cluster.from_chief(lambda: _write(folder, ranks))
        work = tuple(sum(profile.phases.values()) - profile.phases["exchange"] for profile, _ in ranks)
        return replace(ranks[0][0], work=work)


@contextmanager
def _stderr_muted() -> Iterator[None]:
    with Path(os.devnull).open("w") as nowhere, os.fdopen(os.dup(2), "w") as usual:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual.fileno(), 2)


def _by_layer(events: Any, gpu: bool) -> dict[str, float]:
    """Microseconds. A backward event has the sequence number of the forward one that it differentiates."""
    times: dict[str, float] = Counter()  # type: ignore[assignment]
    owners: dict[int, str] = {}
    for event in sorted(events, key=lambda event: event.time_range.start):
        if event.name.startswith("autograd::engine::evaluate_function") and event.sequence_nr in owners:
            times[owners[event.sequence_nr]] += event.device_time_total if gpu else event.cpu_time_total
            continue
        layer = event
        while layer is not None and not layer.name.startswith(_LAYER):
            layer = layer.cpu_parent
        if layer is not None:
            times[label := layer.name.removeprefix(_LAYER)] += (
                event.self_device_time_total if gpu else event.self_cpu_time_total
            )
            if event.sequence_nr >= 0:
                owners[event.sequence_nr] = label
    return times


def _write(folder: Path, ranks: list[tuple[Profile, bytes]]) -> None:
    refuse_foreign(folder / "profile.csv", rb"\Arank,kind,name")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "profile.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["rank", "kind", "name", "ms_per_step", "bytes_per_step"])
            for rank, (profile, trace) in enumerate(ranks):
                (folder / f"trace-rank{rank}.json").write_bytes(gzip.decompress(trace))
                for kind in ("phase", "region", "layer", "operator"):
                    for name, seconds in getattr(profile, f"{kind}s").items():
                        size = round(profile.memory.get(name, 0)) if kind == "operator" else ""
                        table.writerow([rank, kind, inert(name), f"{seconds * 1e3:.4f}", size])
