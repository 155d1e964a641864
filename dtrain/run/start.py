"""Starting or resuming a run: opening its folder, building it from its latest checkpoint, and recording the start.

Before this, resolve.py has found the folder and merged the settings. `open_run` then locks the folder and reads the
checkpoint, has `build` make the engine and restore it, records what this start changes, and opens the datalink. After
it, lifecycle.py calls the hooks' `begin`, which lets the user's state be put back, and runs the loop.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch

from dtrain import log, sharding
from dtrain.cluster.local import Cluster
from dtrain.config.paths import url_of
from dtrain.config.settings import FORK_SETTINGS, LENGTH_SETTINGS, OPERATIONAL_SETTINGS, parse_schedule
from dtrain.config.sources import FLAG
from dtrain.config.spec import RunSpec, StoredSettings
from dtrain.data.splits.steps_only import can_validate
from dtrain.engine.build import Engine, build
from dtrain.engine.loop import Loop
from dtrain.errors import ConfigError, Error, join_names
from dtrain.link.folders import status_of
from dtrain.link.messages import Command
from dtrain.progress import limit_reached
from dtrain.remote.working_copy import fetch
from dtrain.reporting import provenance
from dtrain.reporting.loggers.processes import check_installed, send_missed
from dtrain.reporting.reporter import Listener
from dtrain.run import announce, identity
from dtrain.run.invocation import Origin
from dtrain.run.signals import Signals
from dtrain.storage import remote_runs
from dtrain.storage.changes import USER, ChangeLog, changes_to_replay
from dtrain.storage.checkpoints import Checkpoint
from dtrain.storage.run_dir import CONFIG, LOG, RunDir, settings_fields

_WITHOUT_EFFECT_ON_STEPS = (*OPERATIONAL_SETTINGS, *LENGTH_SETTINGS, "patience")


@contextmanager
def open_run(
    spec: RunSpec, cluster: Cluster, trainer: Any, signals: Signals, listener: Listener, origin: Origin
) -> Iterator[Loop]:
    """Yield the run's loop, at its latest checkpoint and with its datalink open. A finished run's has its `end`.

    Nothing is written until the estimator has been built and found to fit the run.
    """
    folder = spec.folder
    ctx = spec.config.ctx
    with ExitStack() as stack:
        log_file = stack.enter_context(log.handled_by(log.BufferedFileHandler())) if cluster.is_chief else None
        run_dir = None
        if folder and spec.stored:
            run_dir = cluster.on_chief(lambda: stack.enter_context(closing(RunDir(folder, ctx.keep))))
        lazy = sharding.is_enabled(spec.config, cluster)
        checkpoint, changes, was_finished = cluster.from_chief(lambda: _read_run(run_dir, lazy))
        engine = stack.enter_context(build(spec, cluster, checkpoint, changes=changes, trainer=trainer))
        rows = checkpoint["history"] if checkpoint else []
        is_resume = bool(checkpoint or changes.surviving)
        del checkpoint  # it is as large as the state
        check_trainable(spec, engine)
        cluster.from_chief(lambda: check_installed(spec.config.loggers()))

        if was_finished and (limit := _limit_still_reached(spec, engine)):
            log.std.info("This run is finished: it has reached %s = %s.", limit, engine.steering.ctx[limit])
            loop = Loop(engine, signals, folder, rows=rows)
            loop.end = "finished", limit
            cluster.on_chief(lambda: send_missed(loop.checkpointer.folder, spec.config.loggers()))
        else:
            if spec.until is None:
                _record_changes(spec, engine, is_resume)
            if not spec.stored:
                run_dir = cluster.on_chief(lambda: stack.enter_context(closing(RunDir.create(folder, ctx))))
            if log_file and run_dir:
                log_file.path = run_dir.path / LOG
            loop = Loop(engine, signals, cluster.broadcast(run_dir.shown if run_dir else None), run_dir, rows)
            stack.enter_context(_report_failure(loop))
            loop.forks.allow(origin)
            _apply_and_publish(spec, loop, run_dir, listener, origin)

        trains = not loop.end
        yield loop
        if trains and run_dir and spec.until is None:
            _store_final_identity(run_dir, engine)
        if loop.end and not signals.received:
            engine.state.average.copy_to_model()
        final = loop.checkpointer.folder
        if loop.end and not signals.received and url_of(final):
            cluster.on_chief(lambda: fetch(final / "model_best.pt"))
        if loop.end and engine.runtime.sharding:
            remote_runs.refresh(final, journal=False)
            fetch(final / "model_latest.pt")
            engine.runtime.sharding.set_final_weights(final / "model_latest.pt")


def _read_run(run_dir: RunDir | None, lazy: bool) -> tuple[Checkpoint | None, ChangeLog, bool]:
    """Read the latest checkpoint, the recorded changes, and whether the run is finished."""
    if run_dir is None:
        return None, ChangeLog(), False
    changes = ChangeLog(run_dir.path)
    run_dir.finish_rollbacks(changes)
    return run_dir.checkpoints.load_latest(lazy), changes, status_of(run_dir.path)["state"] == "finished"


def check_trainable(spec: RunSpec, engine: Engine) -> None:
    """Raise ConfigError for what would otherwise fail in mid-run."""
    config = spec.config
    data = engine.state.estimator.data
    if not data.train:
        raise ConfigError("build_data gave no training samples.")
    engine.steering.check_plan()
    if engine.state.average.enabled:
        engine.state.average.first_step(engine.steering.rates.extent)  # raises now if the time cannot be told
    if config.ctx.best_metric and not engine.evaluator.mode:
        raise config.setting_error(
            "best_metric", "dtrain cannot tell which way it improves. Give best_mode = min or max"
        )
    if config.ctx.patience and not can_validate(data):
        raise config.setting_error("patience", "it counts validations, and the data has no valid split")


def _limit_still_reached(spec: RunSpec, engine: Engine) -> str:
    """The limit that a finished run stays at, if any. Raises if this start changes the run without extending it."""
    changed = spec.changed()
    ctx = {**engine.steering.ctx, **{key: new for key, (_, new) in changed.items()}}
    limit = limit_reached(ctx, engine.state.progress, engine.evaluator.scores, engine.steering.rates.extent)
    if not limit:
        return ""
    for key, (old, _) in changed.items():
        if key not in _WITHOUT_EFFECT_ON_STEPS:
            raise spec.config.setting_error(
                key, f"the run is finished, with {old}. Raise {limit} too, or {spec.new_run_hint}"
            )
    engine.runtime.cluster.from_chief(lambda: identity.refuse_changed_code(spec, engine.state.estimator, limit))
    return limit


def _record_changes(spec: RunSpec, engine: Engine, is_resume: bool) -> None:
    """Record the settings that a resume changes, or for a new run the changes that it is to replay."""
    steering = engine.steering
    step = engine.state.progress.step
    if is_resume:
        old, new = map(parse_schedule, spec.changed().get("schedule", ([], [])))
        for when, command in new:
            if (when, command) not in old and (due := steering.planned_step(when)) < step:
                raise spec.config.setting_error(
                    "schedule", f"`{command}` falls at step {due:,}, and the run is at {step:,}"
                )
        steering.changes.record_restart(step, spec.restart_changes())
    elif source := spec.config.ctx.replay:
        steering.changes.record_replay(engine.runtime.cluster.from_chief(lambda: changes_to_replay(source)))
    if spec.forking:
        _record_fork_changes(spec, engine)


def _record_fork_changes(spec: RunSpec, engine: Engine) -> None:
    """Record a fork's `fork_lr`, and each flag that gives a setting the value that its parent was steered away from."""
    steering = engine.steering
    step = engine.state.progress.step
    in_force = steering.settings_as_json()
    values = spec.config.json_values()
    recorded = spec.restart_changes()
    for key in steering.settable():
        if key not in recorded and spec.config.sources[key][-1].origin == FLAG and values[key] != in_force[key]:
            steering.changes.record_restart(step, {key: (values[key], values[key])})
    if (rate := spec.config.builtin("fork_lr")) is not None:
        steering.changes.acknowledge(steering.check(Command(a="set", key="lr", val=rate, id="fork_lr")), USER, step)


def _apply_and_publish(spec: RunSpec, loop: Loop, run_dir: RunDir | None, listener: Listener, origin: Origin) -> None:
    """Put this start's changes in force, store its settings, and announce it."""
    engine = loop.engine
    estimator = engine.state.estimator
    run_identity = identity.describe(estimator, spec.stored)
    if spec.stored and (spec.forking or not estimator.fresh):
        run_identity["first_weights"] = spec.stored.first_weights
    if run_dir:
        run_dir.checkpoints.remove_drafts()
    if not estimator.fresh:
        _save_before_changes(spec, loop, run_dir)
    engine.steering.replay_changes(loop.safeguard.pin_before_change)

    differences = engine.runtime.cluster.from_chief(
        lambda: _publish(spec, loop, run_dir, run_identity, listener, origin)
    )
    announce.log_run_start(spec, engine, loop.reporter.folder, differences)
    if spec.stored:
        same_batches = not spec.changed().keys() - {*_WITHOUT_EFFECT_ON_STEPS, *FORK_SETTINGS}
        loop.checkpointer.repeat_check.after_restore(same_batches)


def _save_before_changes(spec: RunSpec, loop: Loop, run_dir: RunDir | None) -> None:
    """Give a fork a checkpoint of its own, and pin the one at which a setting that is not steered changes."""
    if spec.forking:
        if run_dir and loop.evaluator.scores.best_step is None:
            run_dir.checkpoints.tree.scored_after = loop.progress.step
        loop.checkpointer.save(anchor=True, again=True)
    changed = spec.changed()
    for key in changed.keys() - {*OPERATIONAL_SETTINGS, *spec.restart_changes()}:
        old, new = changed[key]
        loop.safeguard.pin_before_change(Command(a="set", key=key, val=new), was={key: old})


def _publish(
    spec: RunSpec,
    loop: Loop,
    run_dir: RunDir | None,
    run_identity: dict[str, Any],
    listener: Listener,
    origin: Origin,
) -> list[str]:
    """Open the datalink and write the start to the folder, on the chief. Returns what differs from the last start."""
    assert run_dir
    runtime = loop.engine.runtime
    stored = StoredSettings(
        **settings_fields(spec),
        **run_identity,
        workers=runtime.cluster.size,
        threads=torch.get_num_threads(),
        channels_last=runtime.channels_last,
        secret_seed=loop.engine.secret_seed,
    )
    secrets = list(spec.config.secrets.values())
    stored.provenance = provenance.describe(spec.estimator, runtime.device, origin.argv, secrets)
    if spec.stored and spec.stored.fork:
        stored.fork = spec.stored.fork.model_copy(update={"legs": []})

    loop.reporter.open(loop.inbox.receive, listener, spec.config.loggers())
    loop.reporter.started(stored, spec.changed(), origin.start_fields())
    loop.checkpointer.wait_alone()
    if spec.until is None:  # only now that its changes are in the journal, or a kill would lose them
        run_dir.store(stored, spec.config.to_ini())
    run_dir.checkpoints.write_tree()
    run_dir.checkpoints.update_top_level_files()
    loop.reporter.enter("running")

    if not spec.stored:
        return []
    differences = list(provenance.describe_differences(spec.stored.provenance, stored.provenance))
    if parts := identity.changed_code(spec.stored, loop.state.estimator):
        differences.append(f"the loss or the layers ({join_names(parts)})")
    return differences


def _store_final_identity(run_dir: RunDir, engine: Engine) -> None:
    """Record what training has changed in the layers and the loss, since the same objects may be given again."""
    assert run_dir.stored
    stored = run_dir.stored.model_copy(update=identity.describe_end(engine.state.estimator, run_dir.stored))
    config = run_dir.path / CONFIG
    if stored != run_dir.stored and config.exists():
        run_dir.store(stored, config.read_text("utf-8"))  # with any edit that awaits the next start


@contextmanager
def _report_failure(loop: Loop) -> Iterator[None]:
    """If the block raises, finish the run's files and publish the failure. In any case, close the loop."""
    with closing(loop.reporter), closing(loop):
        try:
            yield
        except BaseException as error:
            with suppress(Error):
                loop.commands.refuse_unanswered()
                loop.checkpointer.finalize()
            loop.reporter.failed(error)
            raise
