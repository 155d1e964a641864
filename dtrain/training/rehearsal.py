"""Running the loop to measure it: from the first weights, with no run folder, validation or hooks of the user's."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from dtrain.data import Data
from dtrain.errors import Diverged
from dtrain.hooks import Hook
from dtrain.tools import find_lr, tune
from dtrain.tools.profile import Profile, Profiler
from dtrain.training.callbacks import Callbacks
from dtrain.training.loop import Loop
from dtrain.training.run import Run
from dtrain.training.start import Start

WARM_UP_STEPS = 5
TIMED_SECONDS = 0.5


class _Enough(Exception):
    pass


class _Until(Hook):
    def __init__(self, enough: Callable[[], bool]) -> None:
        self.enough = enough

    def post_step(self, trainer: Any) -> None:
        if self.enough():
            raise _Enough


@contextmanager
def _stage(start: Start, settings: Mapping[str, Any], data: Data | None = None) -> Iterator[Loop]:
    with ExitStack() as stack:
        run = Run(start.changed(replay=None, schedule=[], **settings), stack, data)
        loop = stack.enter_context(closing(Loop(run, Callbacks([], None))))
        loop.due = math.inf
        # An estimator may hand over a model that the user goes on to train.
        for tensor in run.parts.tensors():
            stack.callback(tensor.data.copy_, tensor.detach().to("cpu", copy=True))
        yield loop


def _train_until(loop: Loop, enough: Callable[[], bool]) -> None:
    """`enough` is asked after each step, and must answer alike on every rank."""
    loop.hooks = Callbacks([_Until(enough)], None)
    with suppress(_Enough):
        while True:
            loop.advance(lambda: True)


def profile(start: Start, steps: int, folder: Path) -> Profile:
    with _stage(start, {}) as loop, ExitStack() as stack:
        progress, profilers = loop.run.parts.progress, []

        def enough() -> bool:
            if progress.step == WARM_UP_STEPS:
                profilers.append(stack.enter_context(closing(Profiler(loop.run.parts))))
            return progress.step == WARM_UP_STEPS + steps

        _train_until(loop, enough)
        return profilers[0].finish(folder)


def range_test(start: Start, plot: Path) -> find_lr.RangeTest:
    losses: list[float] = []
    with _stage(start, {"lr_minimal": 0, "momentum_curve": []}) as loop:
        loop.run.controls.follow(find_lr.rate)

        def enough() -> bool:
            losses.extend(loop.report())
            return find_lr.is_over(losses)

        with suppress(Diverged):
            _train_until(loop, enough)
    result = find_lr.RangeTest.of(losses, plot)
    start.cluster.from_chief(result.draw)
    return result


def tuning(start: Start, file: Path) -> tune.Tuning:
    with _stage(start, {}) as loop:
        data, choices = loop.run.parts.data, list(tune.candidates(loop.run.parts))

    def seconds(settings: tune.Choice) -> float:
        with _stage(start, settings, data) as loop:
            progress, marks = loop.run.parts.progress, list[tuple[int, float]]()

            def enough() -> bool:
                # The clock is read after 5, 10, 20, ... steps, once the device has caught up, and by the chief.
                if progress.step < (2 * marks[-1][0] if marks else WARM_UP_STEPS):
                    return False
                loop.report()
                marks.append((progress.step, start.cluster.exchange(perf_counter())[0]))
                return marks[-1][1] - marks[0][1] > TIMED_SECONDS

            _train_until(loop, enough)
        return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])

    seconds({})  # a fault of the model's own is raised here, rather than blamed on a candidate
    result = tune.tune(choices, seconds, file)
    start.cluster.from_chief(result.write)
    return result
