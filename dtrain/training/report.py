"""Combining the ranks' metrics, publishing them, and finding a loss that is not finite."""

from collections.abc import Sequence

import numpy as np

from dtrain import log
from dtrain.errors import Diverged
from dtrain.metrics.meter import Meter, Tally
from dtrain.metrics.named import Sums
from dtrain.parts import checkpoint
from dtrain.training.run import Run
from dtrain.training.update import Update


def report(run: Run, meter: Meter, updates: Sequence[Update]) -> Sums:
    """Returns each step's loss since the last call. Raises Diverged, on every rank."""
    if not (steps := meter.steps):
        return np.zeros(0)
    progress, tally, drained = run.parts.progress, Tally(), meter.drain()
    lap = run.pace.end_lap(steps, sum(update.take_waited() for update in updates))
    tallies, by_step, laps = zip(*run.cluster.exchange((*drained, lap)), strict=True)
    for part in tallies:
        tally.add(part)
    Tally(progress.sums).add(tally)
    sums, counts = np.sum(by_step, 0)
    losses = np.divide(sums, counts, out=np.full(steps, np.nan), where=counts > 0)
    scores = tally.values(run.parts.sum_metrics)

    each = [
        float(f"{loss:.6g}") if count else None for loss, count in zip(losses.tolist(), counts.tolist(), strict=True)
    ]
    listed = {"losses": each} if steps > 1 else {}
    run.bulletin.measured("tb", lr=run.controls.lr, **scores, **listed)
    if system := run.pace.system(progress.step, list(laps)):
        run.bulletin.send("sys", s=progress.step, eta=run.pace.eta(progress.step, run.controls.extent.total), **system)
    log.train.log(log.TRACE, "step %d: %s", progress.step, scores)

    for name in (update.loss_name for update in updates):
        if not np.isfinite(tally.sums.get(name, 0)).all():
            bad = np.flatnonzero(~np.isfinite(sums))
            step = progress.step - steps + 1 + int(bad[0]) if bad.size else progress.step
            value = f"{losses[bad[0]]} at" if bad.size else f"{scores[name]} by"
            affected = checkpoint.non_finite(run.parts)
            weights = f"Parameters affected: {affected}." if affected else "The weights are still finite."
            raise Diverged(f"The {name} became {value} step {step}. {weights}", step)
    return losses
