"""A run from its start to its end: finding its folder, resuming it, and leaving a last word."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dtrain import log
from dtrain.cluster import launch
from dtrain.cluster.join import join
from dtrain.cluster.local import Cluster
from dtrain.config.schema import Schema
from dtrain.config.sources import Given, Sources
from dtrain.config.spec import RunSpec, StoredSettings
from dtrain.engine import announce
from dtrain.engine.build import Engine, build
from dtrain.engine.checkpointer import Checkpointer
from dtrain.engine.inbox import Inbox
from dtrain.engine.loop import Loop
from dtrain.engine.signals import Signals
from dtrain.errors import ConfigError, Error
from dtrain.link.folders import status_of
from dtrain.link.messages import Message
from dtrain.progress import limit_reached
from dtrain.reporting.reporter import Listener, Reporter
from dtrain.storage import run_dir as run_dirs
from dtrain.storage.changes import ChangeLog, to_replay
from dtrain.storage.checkpoints import Checkpoint, Checkpoints, listed
from dtrain.storage.run_dir import RunDir


def resolve(
    estimator: type[Any], given: Sequence[Given], schema: Schema, folder: Path | None
) -> tuple[RunSpec, Cluster]:
    """Join the cluster, and find the run that the settings mean. Only the chief need see its folder."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", estimator.__name__.removesuffix("Estimator")).lower()
    schema["name"] = replace(schema["name"], default=schema["name"].default or name or "run")
    early = Sources(schema, given, {})
    cluster = join(early.winner("cluster_timeout"))
    # A script may train several runs, and each must find its own folder when the launcher restarts it.
    words = repr([estimator.__qualname__, *((entry.key, entry.value) for entry in given)])
    job = launch.job() and hashlib.sha256(f"{launch.job()} {words}".encode()).hexdigest()[:16]

    def find() -> tuple[Path | None, StoredSettings | None]:
        found = folder or early.winner("model_dir")
        if found is None and job and launch.is_restart():
            found = run_dirs.of_job(early.winner("work_dir"), job)
        stored = found and run_dirs.read_stored(found)
        if found and stored and not listed(found) and status_of(found)["state"] == "failed":
            stored.values, stored.origins = {}, {}  # they may be what it failed by, and nothing rests on them
        return found, stored

    found, stored = cluster.from_chief(find)
    return RunSpec(estimator, given, RunSpec.configure(schema, given, stored), found, stored, job), cluster


def new_loop(
    engine: Engine, reporter: Reporter, checkpoints: Checkpoints | None, inbox: Inbox, signals: Signals
) -> Loop:
    scores, cluster = engine.evaluator.scores, engine.runtime.cluster
    checkpointer = Checkpointer(engine.state, engine.steering, scores, reporter, cluster, checkpoints)
    return Loop(engine, checkpointer, reporter, inbox, signals)


@contextmanager
def opened(spec: RunSpec, cluster: Cluster, trainer: Any, signals: Signals, listener: Listener) -> Iterator[Loop]:
    """The run's loop, at its latest checkpoint and with its datalink open. A finished run's has its `end` already.

    Nothing is written until the estimator has been built and found to fit the run.
    """
    with ExitStack() as stack:
        log_file, inbox = log.File(), Inbox(cluster)
        if cluster.is_chief:
            stack.enter_context(log.handled_by(log_file))
        run_dir: RunDir | None = None

        def read() -> tuple[Checkpoint | None, ChangeLog, bool]:
            nonlocal run_dir
            if spec.folder is None or spec.stored is None:
                return None, ChangeLog(), False
            run_dir = stack.enter_context(closing(RunDir(spec.folder, spec.config.ctx.keep)))
            finished = status_of(spec.folder)["state"] == "finished"
            return run_dir.checkpoints.load_latest(), ChangeLog(spec.folder), finished

        checkpoint, changes, finished = cluster.from_chief(read)
        engine = stack.enter_context(build(spec, cluster, checkpoint, changes=changes, trainer=trainer))
        check_trainable(spec, engine)
        rows, resumed = checkpoint["history"] if checkpoint else [], bool(checkpoint or changes.surviving)
        del checkpoint  # it is as large as the state
        if finished and (limit := _still_finished(spec, engine)):
            log.std.info("This run is finished: it has reached %s = %s.", limit, engine.steering.ctx[limit])
            loop = new_loop(engine, new_reporter(engine, spec.folder, rows), None, inbox, signals)
            loop.end = "finished", limit
            yield loop
            return
        if resumed:
            changes.record_restart(engine.state.progress.step, spec.steered())
        elif source := spec.config.ctx.replay:
            changes.record_replay(cluster.from_chief(lambda: to_replay(source)))

        def claim() -> Path:
            nonlocal run_dir
            ctx = spec.config.ctx
            run_dir = run_dir or stack.enter_context(closing(RunDir.create(spec.folder, ctx)))
            log_file.path = run_dir.path / "log.txt"
            return run_dir.path

        reporter = stack.enter_context(closing(new_reporter(engine, cluster.from_chief(claim), rows)))
        loop = new_loop(engine, reporter, run_dir.checkpoints if run_dir else None, inbox, signals)
        stack.callback(loop.close)

        def publish() -> None:
            assert run_dir
            stored = _to_store(spec, engine)
            reporter.open(run_dir, inbox.receive, listener)
            reporter.started(stored, spec.changed(), engine.evaluator.mode)
            # Only now that its changes are in the journal, or a kill between the two would lose them.
            run_dir.store(stored, spec.config.to_ini())
            loop.checkpointer.wait()
            reporter.enter("running")

        try:
            loop.checkpointer.catch_up()
            cluster.from_chief(publish)
            announce.opening(spec, engine, reporter.folder)
            yield loop
        except BaseException as error:
            with suppress(Error):
                loop.refuse_the_rest()
            reporter.failed(error)
            raise


def run_to_end(loop: Loop) -> None:
    loop.signals.defer(loop.inbox.wake)
    with loop.hooks.begun(loop.runtime.isolated_rng("begin")):
        loop.run()
        loop.cluster.from_chief(loop.checkpointer.wait)
    assert loop.end
    loop.refuse_the_rest()
    loop.reporter.enter(*loop.end)
    loop.cluster.exchange(None)  # a launcher may kill the chief as soon as another rank exits


def new_reporter(engine: Engine, folder: Path | None = None, rows: Sequence[Message] = ()) -> Reporter:
    state, runtime, steering, _, evaluator, _ = engine
    return Reporter(
        state.estimator,
        steering,
        evaluator.scores,
        lambda: evaluator.metric,
        runtime.cluster.size,
        folder or Path(),
        rows,
    )


def check_trainable(spec: RunSpec, engine: Engine) -> None:
    config, data = spec.config, engine.state.estimator.data
    if not data.train:
        raise ConfigError("build_data gave no training samples.")
    engine.steering.check_plan()
    if engine.state.average.wanted:
        engine.state.average.first_step(engine.steering.rates.extent)  # raises now if the time cannot be told
    if config.ctx.best_metric and not engine.evaluator.mode:
        raise config.mistake("best_metric", "dtrain cannot tell which way it improves. Give best_mode = min or max")
    if config.ctx.patience and not data.valid:
        raise config.mistake("patience", "it counts validations, and the data has no valid split")


def _still_finished(spec: RunSpec, engine: Engine) -> str:
    """The limit that the run stays at. Raises if this start tries to change the run without extending it."""
    ctx = {**engine.steering.ctx, **{key: new for key, (_, new) in spec.changed().items()}}
    limit = limit_reached(ctx, engine.state.progress, engine.evaluator.scores)
    for key, (old, new) in spec.steered().items() if limit else ():
        if old != new and key not in ("max_ep", "max_steps"):
            raise spec.config.mistake(key, f"the run is finished, with {old}. Raise {limit} too, to extend it")
    return limit


def _to_store(spec: RunSpec, engine: Engine) -> StoredSettings:
    return StoredSettings(
        values=spec.config.plain(),
        origins=spec.config.origins(),
        job=spec.job,
        workers=engine.runtime.cluster.size,
        threads=torch.get_num_threads(),
        channels_last=engine.runtime.channels_last,
        samples=engine.state.estimator.data.train.num_total,
    )
