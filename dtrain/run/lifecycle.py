"""Taking a run that `start.open_run` has opened to its end, and a new fork first to the step at which it parts."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from dtrain.cluster.local import Cluster
from dtrain.config.spec import RunSpec
from dtrain.engine.build import Engine
from dtrain.engine.loop import Loop
from dtrain.run.signals import Interrupted
from dtrain.storage import forks
from dtrain.storage.checkpoints import read_tree
from dtrain.storage.run_dir import RunDir, read_stored, settings_fields


def segments(spec: RunSpec, cluster: Cluster) -> Iterator[RunSpec]:
    """Yield what is to be trained, in turn: the parent's steps that a fork has to replay, then the run itself."""
    if spec.forking:
        folder = cluster.from_chief(lambda: _create_fork_folder(spec))
        spec = replace(spec, folder=folder)
        for segment in spec.replay_segments():
            latest = cluster.from_chief(lambda: read_tree(folder).latest())
            if not latest or (latest.step, latest.settled) < (segment.until, True):
                yield segment
    yield spec


def _create_fork_folder(spec: RunSpec) -> Path:
    """Give the fork's folder what it needs of the parent's, unless an earlier start has."""
    assert spec.stored and spec.stored.fork
    fork = spec.stored.fork
    stored = spec.stored.model_copy(update=settings_fields(spec))
    if spec.folder and read_stored(spec.folder):
        run_dir = RunDir(spec.folder, spec.config.ctx.keep)
    else:
        run_dir = RunDir.create(spec.folder, spec.config.ctx)
    with closing(run_dir):
        if not fork.copied:
            run_dir.store(stored, spec.config.to_ini())
            forks.copy_parent(run_dir, fork)
            fork.copied = True
            run_dir.store(stored, spec.config.to_ini())
    return run_dir.shown


@contextmanager
def hooks_active(engine: Engine) -> Iterator[None]:
    """Call the hooks' `begin` on entry, and their `end` on exit."""
    with engine.hooks.active(engine.runtime.isolated_rng("begin")):
        yield


def run(loop: Loop, spec: RunSpec) -> None:
    """Train one segment to its end, and publish the state that the run is in."""
    loop.signals.defer(loop.inbox.wake)
    with hooks_active(loop.engine):
        if spec.until is None:
            loop.run()
        else:
            _replay_until(loop, spec.until)
        loop.checkpointer.send()  # first, since a machine that is being taken away may not last through the rest
        loop.cluster.from_chief(loop.checkpointer.finalize)
    loop.commands.refuse_unanswered()
    state, reason = loop.end or ("running", "")
    loop.reporter.enter(state, reason)
    loop.checkpointer.sender.flush()
    loop.cluster.all_gather(None)  # a launcher may kill the chief as soon as another rank exits


def _replay_until(loop: Loop, step: int) -> None:
    """Repeat a parent's steps. It went on after any stop that its hooks or its schedule asked for, and so does this."""
    progress = loop.progress
    while (progress.step, progress.settled) < (step, True):
        loop.run(step - progress.step)
        loop.end = None
        if loop.signals.received:
            raise Interrupted(loop.signals.received)
    loop.checkpointer.save()
