"""A run from its start to its end: resuming or forking it, opening its folder, and leaving a last word."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dtrain import log, sharding
from dtrain.cluster.local import Cluster
from dtrain.config.settings import INCIDENTAL, LENGTHS, read_schedule
from dtrain.config.spec import FORMAT, RunSpec, StoredSettings
from dtrain.engine.build import Engine, build
from dtrain.engine.loop import Loop
from dtrain.errors import ConfigError, Error, some_of
from dtrain.link.folders import status_of
from dtrain.link.messages import Command
from dtrain.progress import limit_reached
from dtrain.reporting import provenance
from dtrain.reporting.loggers.processes import check_installed
from dtrain.reporting.reporter import Listener
from dtrain.run import announce, identity
from dtrain.run.signals import Interrupted, Signals
from dtrain.storage import forks
from dtrain.storage.changes import ChangeLog, to_replay
from dtrain.storage.checkpoints import Checkpoint, read_tree
from dtrain.storage.run_dir import CONFIG, LOG, RunDir, read_stored


def stretches(spec: RunSpec, cluster: Cluster) -> Iterator[RunSpec]:
    """What is to be trained, in turn: the run itself, and before that what a new fork lacks of its parent's steps."""
    if spec.forking:
        spec = replace(spec, folder=cluster.from_chief(lambda: _seed_fork(spec)))
        for leg in spec.legs():
            latest = cluster.from_chief(lambda: read_tree(spec.folder or Path()).latest())
            if not latest or (latest.step, latest.settled) < (leg.until, True):
                yield leg
    yield spec


def _seed_fork(spec: RunSpec) -> Path:
    """Give the fork's folder what it needs of the parent's, unless an earlier start has."""
    assert spec.stored and spec.stored.fork
    ctx, stored, fork = spec.config.ctx, spec.stored.model_copy(update=_settings(spec)), spec.stored.fork
    known = spec.folder and read_stored(spec.folder)
    with closing(
        RunDir(spec.folder, ctx.keep) if spec.folder and known else RunDir.create(spec.folder, ctx)
    ) as run_dir:
        if not fork.copied:
            run_dir.store(stored, spec.config.to_ini())
            forks.copy_parent(run_dir, fork)
            fork.copied = True
            run_dir.store(stored, spec.config.to_ini())
        return run_dir.shown


@contextmanager
def opened(
    spec: RunSpec, cluster: Cluster, trainer: Any, signals: Signals, listener: Listener, words: Sequence[str] | None
) -> Iterator[Loop]:
    """The run's loop, at its latest checkpoint and with its datalink open. A finished run's has its `end` already.

    Nothing is written until the estimator has been built and found to fit the run. `words` are the command line's.
    """
    folder, ctx = spec.folder, spec.config.ctx
    with ExitStack() as stack:
        log_file = stack.enter_context(log.handled_by(log.File())) if cluster.is_chief else None
        run_dir = None
        if folder and spec.stored:
            run_dir = cluster.on_chief(lambda: stack.enter_context(closing(RunDir(folder, ctx.keep))))
        lazy = sharding.applies(spec.config, cluster)
        checkpoint, changes, finished = cluster.from_chief(lambda: _read(run_dir, lazy))
        engine = stack.enter_context(build(spec, cluster, checkpoint, changes=changes, trainer=trainer))
        rows, resumed = checkpoint["history"] if checkpoint else [], bool(checkpoint or changes.surviving)
        del checkpoint  # it is as large as the state
        check_trainable(spec, engine)
        cluster.from_chief(lambda: check_installed(spec.config.loggers()))
        if finished and (limit := _still_finished(spec, engine)):
            log.std.info("This run is finished: it has reached %s = %s.", limit, engine.steering.ctx[limit])
            loop = Loop(engine, signals, folder, rows=rows)
            loop.end = "finished", limit
        else:
            _record_start(spec, engine, cluster, resumed)
            if not spec.stored:
                run_dir = cluster.on_chief(lambda: stack.enter_context(closing(RunDir.create(folder, ctx))))
            if log_file and run_dir:
                log_file.path = run_dir.path / LOG
            loop = Loop(engine, signals, cluster.broadcast(run_dir.shown if run_dir else None), run_dir, rows)
            stack.enter_context(_last_word(loop))
            _begin(spec, loop, run_dir, listener, words)
        trains = not loop.end
        yield loop
        if trains and run_dir and spec.until is None:
            _store_end(run_dir, engine)
        if loop.end and not signals.received:
            engine.state.average.adopt()
        if loop.end and engine.runtime.sharding:
            engine.runtime.sharding.end_with(loop.checkpointer.folder / "model_latest.pt")


def _read(run_dir: RunDir | None, lazy: bool) -> tuple[Checkpoint | None, ChangeLog, bool]:
    """The latest checkpoint, the recorded changes, and whether the run is finished."""
    if run_dir is None:
        return None, ChangeLog(), False
    run_dir.finish_rollbacks(changes := ChangeLog(run_dir.path))
    return run_dir.checkpoints.load_latest(lazy), changes, status_of(run_dir.path)["state"] == "finished"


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
    changed, steering = spec.changed(), engine.steering
    ctx = {**steering.ctx, **{key: new for key, (_, new) in changed.items()}}
    limit = limit_reached(ctx, engine.state.progress, engine.evaluator.scores, steering.rates.extent)
    for key, (old, _) in changed.items() if limit else ():
        if key not in (*INCIDENTAL, *LENGTHS, "patience"):
            raise spec.config.mistake(key, f"the run is finished, with {old}. Raise {limit} too, or {spec.ways_on}")
    if limit:
        engine.runtime.cluster.from_chief(lambda: identity.refuse_changed_code(spec, engine.state.estimator, limit))
    return limit


def _record_start(spec: RunSpec, engine: Engine, cluster: Cluster, resumed: bool) -> None:
    steering, step = engine.steering, engine.state.progress.step
    if spec.until is not None:
        return
    if resumed:
        old, new = map(read_schedule, spec.changed().get("schedule", ([], [])))
        for when, command in (entry for entry in new if entry not in old):
            if (due := steering.planned_step(when)) < step:
                raise spec.config.mistake("schedule", f"`{command}` falls at step {due:,}, and the run is at {step:,}")
        steering.changes.record_restart(step, spec.restart_changes())
    elif source := spec.config.ctx.replay:
        steering.changes.record_replay(cluster.from_chief(lambda: to_replay(source)))


def _begin(spec: RunSpec, loop: Loop, run_dir: RunDir | None, listener: Listener, words: Sequence[str] | None) -> None:
    """Keep the checkpoint that this start changes anything at, store the settings, and tell the world."""
    engine, reporter, changed = loop.engine, loop.reporter, spec.changed()
    described = identity.describe(engine.state.estimator, spec.stored)
    if spec.stored and (spec.forking or not engine.state.estimator.fresh):
        described["first_weights"] = spec.stored.first_weights
    if run_dir:
        run_dir.checkpoints.clean_up()
    if not engine.state.estimator.fresh:
        if spec.forking:
            if run_dir and engine.evaluator.scores.best_step is None:
                run_dir.checkpoints.tree.scored_after = loop.progress.step
            loop.checkpointer.save(anchor=True, again=True)
        for key in changed.keys() - {*INCIDENTAL, *spec.restart_changes()}:
            loop.checkpointer.keep_before(Command(a="set", key=key, val=changed[key][1]), {key: changed[key][0]})
    loop.checkpointer.take_up()

    def publish() -> list[str]:
        assert run_dir
        fork, secrets = spec.stored.fork if spec.stored else None, list(spec.config.secrets.values())
        machine: dict[str, Any] = {"workers": engine.runtime.cluster.size, "threads": torch.get_num_threads()}
        stored = StoredSettings(**_settings(spec), **described, **machine, channels_last=engine.runtime.channels_last)
        stored.provenance = provenance.describe(spec.estimator, engine.runtime.device, words, secrets)
        stored.fork = fork and fork.model_copy(update={"legs": []})
        reporter.open(loop.inbox.receive, listener, spec.config.loggers())
        reporter.started(stored, changed, words)
        loop.checkpointer.wait()
        if spec.until is None:  # only now that its changes are in the journal, or a kill would lose them
            run_dir.store(stored, spec.config.to_ini())
        run_dir.checkpoints.write_tree()
        run_dir.checkpoints.publish()
        reporter.enter("running")
        if not spec.stored:
            return []
        parts = identity.changed_code(spec.stored, engine.state.estimator)
        in_code = [f"the loss or the layers ({some_of(parts)})"] if parts else []
        return [*provenance.changes(spec.stored.provenance, stored.provenance), *in_code]

    announce.opening(spec, engine, reporter.folder, engine.runtime.cluster.from_chief(publish))
    if spec.stored:
        same_batches = not changed.keys() - {*INCIDENTAL, *LENGTHS, "patience", "fork_from", "fork_at"}
        loop.checkpointer.outcomes.after_restore(same_batches)


def _store_end(run_dir: RunDir, engine: Engine) -> None:
    """Record what training has changed in the layers and the loss, since the same objects may be given again."""
    assert run_dir.stored
    stored = run_dir.stored.model_copy(update=identity.describe_end(engine.state.estimator, run_dir.stored))
    if stored != run_dir.stored and (config := run_dir.path / CONFIG).exists():
        run_dir.store(stored, config.read_text("utf-8"))  # with any edit that awaits the next start


def _settings(spec: RunSpec) -> dict[str, Any]:
    """The fields of StoredSettings that follow from the settings alone."""
    config = spec.config
    own = {
        "format": FORMAT,
        "values": config.plain(),
        "origins": config.origins(),
        "secrets": config.given_secrets(),
        "job": spec.job,
    }
    return own | {
        "paths": {
            key: (os.path.normpath(config.cwd / config.values[key]), "")
            for key in config.paths()
            if not config.values[key].is_absolute()
        }
    }


@contextmanager
def _last_word(loop: Loop) -> Iterator[None]:
    """However the start ends, its files are complete and its state is published."""
    with closing(loop.reporter), closing(loop):
        try:
            yield
        except BaseException as error:
            with suppress(Error):
                loop.commands.refuse_the_rest()
                loop.checkpointer.come_to_rest()
            loop.reporter.failed(error)
            raise


@contextmanager
def begun(engine: Engine) -> Iterator[None]:
    """Between the hooks' `begin` and their `end`."""
    with engine.hooks.begun(engine.runtime.isolated_rng("begin")):
        yield


def run(loop: Loop, spec: RunSpec) -> None:
    """Train to the end, or on the way to a fork up to its step."""
    engine, until = loop.engine, spec.until
    loop.signals.defer(loop.inbox.wake)
    with begun(engine):
        if until is None:
            loop.run()
        else:
            _run_leg(loop, until)
        engine.runtime.cluster.from_chief(loop.checkpointer.come_to_rest)
    loop.commands.refuse_the_rest()
    loop.reporter.enter(*(loop.end or ("running", "")))
    engine.runtime.cluster.exchange(None)  # a launcher may kill the chief as soon as another rank exits


def _run_leg(loop: Loop, until: int) -> None:
    """The parent went on after any stop that its hooks or its schedule asked for, and so does this."""
    progress = loop.progress
    while (progress.step, progress.settled) < (until, True):
        loop.run(until - progress.step)
        loop.end = None
        if loop.signals.received:
            raise Interrupted(loop.signals.received)
    loop.checkpointer.save()
