"""Running the loop to measure it: from the first weights, with no run folder, validation or hooks of the user's."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.config.spec import RunSpec
from dtrain.data import Data
from dtrain.engine.build import build
from dtrain.engine.loop import Loop
from dtrain.errors import Diverged
from dtrain.estimator import all_buffers
from dtrain.reporting.profiling import Profile, Profiler
from dtrain.run import start
from dtrain.run.signals import Signals
from dtrain.storage.checkpoints import Checkpoint
from dtrain.tools import find_lr, tune
from dtrain.utils.files import check_safe_to_overwrite

WARM_UP_STEPS = 5
CACHE_WARM_UP_STEPS = 20
TIMED_SECONDS = 0.5

# The settings of a loop that makes nothing but steps, for as long as they are asked for.
_STEPS_ONLY: dict[str, Any] = {
    "validate_ep": 0,
    "schedule": [],
    "on_nan": "stop",
    "validate_steps": None,
    "time_limit": None,
    "replay": None,
}


@contextmanager
def dry_loop(
    spec: RunSpec,
    cluster: Cluster,
    settings: Mapping[str, Any],
    data: Data | None = None,
    checkpoint: Checkpoint | None = None,
    trainer: Any = None,
) -> Iterator[Loop]:
    """Build a loop with these `settings` that only makes steps. The weights and buffers are restored on exit.

    Hooks run only if there is a `trainer` to call them with.
    """
    spec = spec.for_dry_run(**{**_STEPS_ONLY, **settings})
    with build(spec, cluster, checkpoint, trainer=trainer, data=data) as engine, ExitStack() as stack:
        start.check_trainable(spec, engine)
        estimator = engine.state.estimator
        # An estimator may hand over a model that the user goes on to train.
        for tensor in (*estimator.named_parameters().values(), *all_buffers(estimator)):
            stack.callback(tensor.data.copy_, tensor.detach().to("cpu", copy=True))
        yield stack.enter_context(closing(Loop(engine, Signals())))


def _zero_rate(step: int) -> float:
    """A learning rate of 0: timing needs no learning, and should not end in a loss that is not finite."""
    return 0.0


def profile(spec: RunSpec, cluster: Cluster, steps: int, folder: Path) -> Profile:
    """Profile so many steps after a warm-up, and write the report and traces into `folder`."""
    with dry_loop(spec, cluster, {}) as loop:
        loop.steering.follow(_zero_rate)
        loop.run(WARM_UP_STEPS)
        with closing(Profiler(loop.state.estimator, cluster)) as profiler:
            loop.run(steps)
            return profiler.finish(folder)


def range_test(spec: RunSpec, cluster: Cluster, plot: Path) -> find_lr.RangeTest:
    """Run the learning-rate range test, and write its plot."""
    cluster.from_chief(lambda: check_safe_to_overwrite(plot, find_lr.SIGNATURE))  # before the work, not after it
    losses: list[float] = []
    with dry_loop(spec, cluster, {"lr_minimal": 0, "momentum_curve": []}) as loop, suppress(Diverged):
        loop.steering.follow(find_lr.rate_at)
        while not (losses and find_lr.should_stop(losses)):
            loop.run(1)
            losses.extend(loop.losses)
    result = find_lr.RangeTest.from_losses(losses, plot)
    cluster.from_chief(result.write_plot)
    return result


def _share_of_compiling(loop: Loop, warm_up_seconds: float, known: dict[str, float]) -> float:
    """The seconds that compiling adds to each step of the whole run. `known` has those of each mode's first warm-up."""
    ctx = loop.steering.ctx
    total = loop.steering.rates.extent.total
    if not (ctx.compile and total):
        return 0.0
    if ctx.compile_mode not in known:
        known[ctx.compile_mode] = warm_up_seconds
        log.std.info("Compiling took %.0f s, which counts against the run's %s steps.", warm_up_seconds, f"{total:,}")
    return known[ctx.compile_mode] / total


def tune_settings(spec: RunSpec, cluster: Cluster, file: Path) -> tune.Tuning:
    """Time the candidate settings, and write the fastest to an ini file."""
    cluster.from_chief(lambda: check_safe_to_overwrite(file, tune.SIGNATURE))
    with dry_loop(spec, cluster, {}) as loop:
        data = loop.data
        choices = list(tune.candidates(loop.state.estimator))

    compile_seconds: dict[str, float] = {}  # by mode, from its first use, since later ones find the compiled code

    def time_step(settings: tune.Choice) -> float:
        """The seconds that a step takes, with its share of the time to compile."""
        warm_up = WARM_UP_STEPS
        if settings.get("cache"):
            # A cache pays from the second epoch on, so it is timed on a short one that the warm-up has gone through.
            warm_up = CACHE_WARM_UP_STEPS
            settings = settings | {"limit_train": warm_up * data.train.batch_size}
        with dry_loop(spec, cluster, settings, data) as loop:
            loop.steering.follow(_zero_rate)
            started = perf_counter()
            loop.run(warm_up)
            began = perf_counter()
            compile_share = _share_of_compiling(loop, cluster.broadcast(began - started), compile_seconds)
            elapsed = 0.0
            while elapsed < TIMED_SECONDS:  # by the chief's clock, so that all ranks take the same steps
                loop.run(loop.progress.step)  # doubles the steps so far
                elapsed = cluster.broadcast(perf_counter() - began)
            return elapsed / (loop.progress.step - warm_up) + compile_share

    time_step({})  # a fault of the model's own is raised here, rather than blamed on a candidate
    result = tune.tune(choices, time_step, file)
    cluster.from_chief(result.write)
    return result
