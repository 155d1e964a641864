"""Profiling a step's time by phase, by layer and by operator."""

import csv
import gzip
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
from dtrain.utils.files import check_safe_to_overwrite, explain_write_errors
from dtrain.utils.spreadsheet import escape_csv_formula
from dtrain.utils.text_table import text_table

PHASES = ("data", "forward", "backward", "exchange", "optimizer")
COMPILED = "compiled step"  # a phase in place of the last four, where they are one graph
MAX_TIME_ROWS = 8  # in each table of the report
MAX_MEMORY_ROWS = 5
MIN_BOTTLENECK_SHARE = 0.15  # of a step, for a single layer to be named as the bottleneck
MICROSECOND = 1e-6  # the unit of torch's profiler
_LAYER_PREFIX = "layer "  # of the ranges that mark a layer's forward pass in the trace
# How the report names each bottleneck outside the model.
_ADVICE = {
    "data": "the data loader. Raise num_workers, or hold the data as tensors",
    "exchange": "the gradient exchange. Try a larger batch or fp16_allreduce",
    "optimizer": "the optimizer. Try a larger batch",
    "other": "what lies outside the step, such as hooks",
}


@dataclass(frozen=True)
class Profile:
    """A breakdown of a step's time on rank 0, as `Trainer.profile` returns it. Printed, it is the report.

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
        outside_model = {phase: seconds for phase, seconds in self.phases.items() if phase in _ADVICE}
        slowest = max(outside_model, key=lambda phase: outside_model[phase])
        if self.phases["forward"] + self.phases["backward"] + self.phases.get(COMPILED, 0) > outside_model[slowest]:
            return next(iter(self.layers), "model")
        return slowest

    def __str__(self) -> str:
        total = sum(self.phases.values())

        def time_table(title: str, times: dict[str, float]) -> list[str]:
            shown = list(times.items())[:MAX_TIME_ROWS]
            rows = [(name, f"{seconds * 1e3:.3f}", f"{seconds / total:.0%}") for name, seconds in shown]
            return [text_table((title, "ms a step", "share"), rows), ""] if rows else []

        memory = [(name, f"{size / 1e6:.2f}") for name, size in list(self.memory.items())[:MAX_MEMORY_ROWS]]
        return "\n".join(
            [
                *time_table("phase", self.phases),
                *time_table("region", self.regions),
                *time_table("layer", self.layers),
                *time_table("operator", self.operators),
                text_table(("operator", "MB allocated"), memory),
                "",
                f"A step takes {total * 1e3:.2f} ms under the profiler, over {self.steps} steps.",
                f"The bottleneck is {self._describe_bottleneck(total)}.",
                f"profile.csv and a Chrome trace per rank are in {self.folder}",
            ]
        )

    def _describe_bottleneck(self, total: float) -> str:
        name = self.bottleneck
        slowest = max(self.work)
        waits_for_straggler = name == "exchange" and slowest - self.work[0] > self.phases[name] / 2
        if waits_for_straggler:
            return (
                f"rank {self.work.index(slowest)}, which works for {slowest * 1e3:.1f} ms a step against rank 0's"
                f" {self.work[0] * 1e3:.1f}. profile.csv has its figures"
            )
        if name not in self.layers:
            return _ADVICE.get(name, "the model")
        share = self.layers[name] / total
        if share < MIN_BOTTLENECK_SHARE:
            return f"the model as a whole: no layer takes more than {share:.0%} of a step"
        return f"the model, and in it {name} ({share:.0%} of a step)"


class Profiler:
    """Profiles the steps from its construction until `finish` or `close`. It changes nothing that a step computes."""

    def __init__(self, estimator: Estimator, cluster: Cluster) -> None:
        self._estimator = estimator
        self._cluster = cluster
        supported = {activity.name.lower(): activity for activity in torch.profiler.supported_activities()}
        self._on_gpu = estimator.device.type != "cpu" and estimator.device.type in supported
        self._first_step = estimator.progress.step
        self._region_seconds: Counter[str] = Counter()
        self._stack = ExitStack()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler logs each start and stop
        activities = [ProfilerActivity.CPU]
        if self._on_gpu:
            activities.append(supported[estimator.device.type])
        older_tensor = torch.empty(1)
        self._torch_profiler = self._stack.enter_context(
            torch.profiler.profile(activities=activities, profile_memory=True)
        )
        with _stderr_muted():  # torch warns of the first tensor that is freed but was made before profiling began
            del older_tensor
        if not estimator.ctx.compile:  # a compiled model has no layers, and hooks would make it compile again
            self._mark_layers()
        regions.marker = self._mark_region
        self._stack.callback(setattr, regions, "marker", None)
        self._start_time = self._now()

    def _now(self) -> float:
        """The time, once the device has finished its queued work."""
        if self._estimator.device.type != "cpu":
            torch.accelerator.synchronize(self._estimator.device)
        return perf_counter()

    def _mark_region(self, name: str) -> AbstractContextManager[None]:
        """A region inside a compiled step is not timed, since that would change the graph, and so the weights."""
        return nullcontext() if torch.compiler.is_compiling() else self._time_region(name)

    @contextmanager
    def _time_region(self, name: str) -> Iterator[None]:
        with record_function(name):
            start = self._now()
            try:
                yield
            finally:
                self._region_seconds[name] += self._now() - start  # type: ignore[assignment]

    def _mark_layers(self) -> None:
        """Hook each layer, so that its forward pass is a named range in the trace."""
        open_ranges: list[Any] = []

        def enter(label: str, *_: Any) -> None:
            open_ranges.append(record_function(_LAYER_PREFIX + label).__enter__())

        def leave(*_: Any) -> None:
            open_ranges.pop().__exit__(None, None, None)

        for name, layer in self._estimator.model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                label = f"{name or 'model'} ({type(layer).__name__})"
                self._stack.enter_context(layer.register_forward_pre_hook(partial(enter, label)))
                self._stack.enter_context(layer.register_forward_hook(leave, always_call=True))

    def close(self) -> None:
        """Stop profiling, and remove the hooks."""
        self._stack.close()

    def finish(self, folder: Path) -> Profile:
        """Stop profiling, and return rank 0's profile. Every rank calls this, and the chief writes the files."""
        elapsed = self._now() - self._start_time
        self.close()
        local = self._summarize(elapsed, folder)
        ranks = self._cluster.all_gather((local, self._compressed_trace()))
        self._cluster.from_chief(lambda: _write_files(folder, ranks))
        profiles = [profile for profile, _ in ranks]
        work = tuple(sum(profile.phases.values()) - profile.phases["exchange"] for profile in profiles)
        return replace(profiles[0], work=work)

    def _summarize(self, elapsed: float, folder: Path) -> Profile:
        """This rank's profile, of steps that took `elapsed` seconds in all."""
        steps = self._estimator.progress.step - self._first_step
        events = self._torch_profiler.key_averages()
        operators = [event for event in events if "::" in event.key and "autograd::" not in event.key]
        if self._on_gpu:
            operator_times = {event.key: event.self_device_time_total for event in operators}
            operator_memory = {event.key: event.self_device_memory_usage for event in operators}
        else:
            operator_times = {event.key: event.self_cpu_time_total for event in operators}
            operator_memory = {event.key: event.self_cpu_memory_usage for event in operators}
        phases = {phase: self._region_seconds[phase] / steps for phase in PHASES}
        if COMPILED in self._region_seconds:
            phases[COMPILED] = self._region_seconds[COMPILED] / steps

        def per_step(values: dict[str, Any], unit: float = 1) -> dict[str, float]:
            return {name: value * unit / steps for name, value in Counter(values).most_common() if value > 0}

        return Profile(
            steps=steps,
            phases=phases | {"other": max(0.0, elapsed / steps - sum(phases.values()))},
            regions=per_step({name: seconds for name, seconds in self._region_seconds.items() if name not in phases}),
            layers=per_step(_microseconds_by_layer(self._torch_profiler.events(), self._on_gpu), MICROSECOND),
            operators=per_step(operator_times, MICROSECOND),
            memory=per_step(operator_memory),
            folder=folder,
        )

    def _compressed_trace(self) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json")
            self._torch_profiler.export_chrome_trace(str(path))
            return gzip.compress(path.read_bytes(), compresslevel=1)


@contextmanager
def _stderr_muted() -> Iterator[None]:
    with Path(os.devnull).open("w") as devnull, os.fdopen(os.dup(2), "w") as saved_stderr:
        os.dup2(devnull.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_stderr.fileno(), 2)


def _microseconds_by_layer(events: Any, gpu: bool) -> dict[str, float]:
    """The time of each layer's forward and backward passes, without its sub-layers.

    A backward event has the sequence number of the forward one that it differentiates.
    """
    times: dict[str, float] = Counter()  # type: ignore[assignment]
    layer_by_sequence_nr: dict[int, str] = {}
    for event in sorted(events, key=lambda event: event.time_range.start):
        if event.name.startswith("autograd::engine::evaluate_function") and event.sequence_nr in layer_by_sequence_nr:
            times[layer_by_sequence_nr[event.sequence_nr]] += event.device_time_total if gpu else event.cpu_time_total
            continue
        layer = event
        while layer is not None and not layer.name.startswith(_LAYER_PREFIX):
            layer = layer.cpu_parent
        if layer is not None:
            label = layer.name.removeprefix(_LAYER_PREFIX)
            times[label] += event.self_device_time_total if gpu else event.self_cpu_time_total
            if event.sequence_nr >= 0:
                layer_by_sequence_nr[event.sequence_nr] = label
    return times


def _write_files(folder: Path, ranks: list[tuple[Profile, bytes]]) -> None:
    """Write profile.csv and the Chrome traces, from each rank's profile and compressed trace."""
    check_safe_to_overwrite(folder / "profile.csv", rb"\Arank,kind,name")
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "profile.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["rank", "kind", "name", "ms_per_step", "bytes_per_step"])
            for rank, (profile, trace) in enumerate(ranks):
                (folder / f"trace-rank{rank}.json").write_bytes(gzip.decompress(trace))
                for kind in ("phase", "region", "layer", "operator"):
                    for name, seconds in getattr(profile, f"{kind}s").items():
                        size = round(profile.memory.get(name, 0)) if kind == "operator" else ""
                        table.writerow([rank, kind, escape_csv_formula(name), f"{seconds * 1e3:.4f}", size])
