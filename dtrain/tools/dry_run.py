"""Running the loop to measure it: from the first weights, with no run folder, validation or hooks of the user's."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from dtrain.cluster.local import Cluster
from dtrain.config.spec import RunSpec
from dtrain.data import Data
from dtrain.engine.build import build
from dtrain.engine.loop import Loop
from dtrain.errors import Diverged
from dtrain.estimator import all_buffers
from dtrain.reporting.profiling import Profile, Profiler
from dtrain.run import lifecycle
from dtrain.run.signals import Signals
from dtrain.storage.checkpoints import Checkpoint
from dtrain.tools import find_lr, tune
from dtrain.utils.files import refuse_foreign

WARM_UP_STEPS = 5
CACHED_STEPS = 20
TIMED_SECONDS = 0.5

# Nothing but steps, for as long as they are asked for.
_STEPS_ONLY: dict[str, Any] = {"validate_ep": 0, "schedule": [], "on_nan": "stop"}
_STEPS_ONLY |= dict.fromkeys(("validate_steps", "time_limit", "replay"))


@contextmanager
def dry_loop(
    spec: RunSpec,
    cluster: Cluster,
    settings: Mapping[str, Any],
    data: Data | None = None,
    checkpoint: Checkpoint | None = None,
    trainer: Any = None,
) -> Iterator[Loop]:
    """Hooks run only if there is a `trainer` to call them with."""
    spec = spec.for_dry_run(**{**_STEPS_ONLY, **settings})
    with build(spec, cluster, checkpoint, trainer=trainer, data=data) as engine, ExitStack() as stack:
        lifecycle.check_trainable(spec, engine)
        estimator = engine.state.estimator
        # An estimator may hand over a model that the user goes on to train.
        for tensor in (*estimator.named_parameters().values(), *all_buffers(estimator)):
            stack.callback(tensor.data.copy_, tensor.detach().to("cpu", copy=True))
        yield stack.enter_context(closing(Loop(engine, Signals())))


def _no_rate(step: int) -> float:
    """Timing needs no learning, and should not end in a loss that is not finite."""
    return 0.0


def profile(spec: RunSpec, cluster: Cluster, steps: int, folder: Path) -> Profile:
    with dry_loop(spec, cluster, {}) as loop:
        loop.steering.follow(_no_rate)
        loop.run(WARM_UP_STEPS)
        with closing(Profiler(loop.state.estimator, cluster)) as profiler:
            loop.run(steps)
            return profiler.finish(folder)


def range_test(spec: RunSpec, cluster: Cluster, plot: Path) -> find_lr.RangeTest:
    cluster.from_chief(lambda: refuse_foreign(plot, find_lr.SIGNATURE))  # before the work, not after it
    losses: list[float] = []
    with dry_loop(spec, cluster, {"lr_minimal": 0, "momentum_curve": []}) as loop, suppress(Diverged):
        loop.steering.follow(find_lr.rate)
        while not (losses and find_lr.is_over(losses)):
            loop.run(1)
            losses.extend(loop.losses)
    result = find_lr.RangeTest.of(losses, plot)
    cluster.from_chief(result.draw)
    return result


def tuning(spec: RunSpec, cluster: Cluster, file: Path) -> tune.Tuning:
    cluster.from_chief(lambda: refuse_foreign(file, tune.SIGNATURE))
    with dry_loop(spec, cluster, {}) as loop:
        data, choices = loop.data, list(tune.candidates(loop.state.estimator))

    def seconds(settings: tune.Choice) -> float:
        # A cache pays from the second epoch on, so it is timed on a short one that the warm-up has gone through.
        warm_up = CACHED_STEPS if settings.get("cache") else WARM_UP_STEPS
        short = {"limit_train": warm_up * data.train.batch_size} if settings.get("cache") else {}
        with dry_loop(spec, cluster, settings | short, data) as loop:
            loop.steering.follow(_no_rate)
            loop.run(warm_up)
            began, elapsed = perf_counter(), 0.0
            while elapsed < TIMED_SECONDS:  # by the chief's clock, so that all ranks take the same steps
                loop.run(loop.progress.step)
                elapsed = cluster.broadcast(perf_counter() - began)
            return elapsed / (loop.progress.step - warm_up)

    seconds({})  # a fault of the model's own is raised here, rather than blamed on a candidate
    result = tune.tune(choices, seconds, file)
    cluster.from_chief(result.write)
    return result
