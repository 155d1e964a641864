"""The one loop."""

from collections.abc import Callable
from contextlib import closing, nullcontext

from dtrain.metrics.meter import Meter, Tally
from dtrain.metrics.named import Sums
from dtrain.training.callbacks import Callbacks
from dtrain.training.report import report
from dtrain.training.run import Run
from dtrain.training.update import Update


class Loop:
    def __init__(self, run: Run, hooks: Callbacks) -> None:
        self.run, self.hooks = run, hooks
        self.due: float = 0  # the step after which the next sync point falls
        self._meter = Meter(run.parts.sum_metrics, run.parts.graphed)
        self._updates = [Update(run.parts, name, self._meter) for name in run.parts.optimizers]

    def advance(self, sync: Callable[[], bool]) -> None:
        """Train until the epoch ends, or until a sync point says that the run has stopped or moved."""
        if not sync():
            return
        parts, controls, progress = self.run.parts, self.run.controls, self.run.parts.progress
        pre_step, post_step = self.hooks.of("pre_step"), self.hooks.of("post_step")
        if progress.position == 0:
            parts.set_modes()
            self.hooks.call("pre_epoch")
        with closing(parts.data.train.read(progress.epoch, progress.position)) as batches:
            for batch in self.run.pace.timed(batches):
                for hook in pre_step:
                    hook()
                controls.write(progress.step)
                with parts.products.deciding(progress) if parts.products.undecided else nullcontext():
                    for update in self._updates:
                        update(batch)
                progress.step += 1
                progress.position += batch.samples
                progress.settled = False
                self._meter.steps += 1
                if parts.average:
                    parts.average.update(progress.step)
                for hook in post_step:
                    hook()
                if progress.step >= self.due and not batch.last and not sync():
                    return
        self.report()
        progress.train, progress.sums = Tally(progress.sums).values(parts.sum_metrics), {}
        progress.epoch, progress.position = progress.epoch + 1, 0
        self.hooks.metrics = dict(progress.train)
        self.hooks.call("post_epoch")

    def report(self) -> Sums:
        """Publish the steps since the last call, and return their losses. Raises Diverged."""
        return report(self.run, self._meter, self._updates)

    def close(self) -> None:
        for update in self._updates:
            update.close()
