"""What follows a loss or weights that are not finite."""

from typing import NoReturn

from dtrain import log
from dtrain.errors import ConfigError, Diverged
from dtrain.link.messages import Command
from dtrain.steering import orders
from dtrain.training.run import Run

MAX_TRIES = 5
FACTOR = 0.5


def recover(run: Run, error: Diverged) -> None:
    """Go back to the latest checkpoint that the settings asked for, at a lower rate, or else raise."""
    steering, anchor, step = run.steering, run.parts.progress.anchor, run.parts.progress.step
    if run.controls.ctx.on_nan != "rollback" or anchor is None:
        _give_up(run, error, "Try a lower lr_initial, or clip_norm.")
    if steering.recoveries >= MAX_TRIES:
        _give_up(run, error, f"Lowering the rate {MAX_TRIES} times has not helped.")
    steered = run.controls.rate(step)
    try:
        run.rollback(Command(a="rollback", val=anchor), orders.ON_NAN, recovering=True)
    except ConfigError as refusal:
        _give_up(run, error, f"It cannot be rolled back: {refusal}.")
    steering.recoveries += 1
    # The rollback abandons later changes of the rate, but one that had lowered it still counts.
    factor = FACTOR * (steered / restored if 0 < steered < (restored := run.controls.rate(step)) else 1)
    log.train.warning("%s Going back to step %d at %.3g times the rate.", error, anchor, factor)
    steering.change(Command(a="scale", val=factor), orders.ON_NAN, anchor)
    run.bulletin.acks()


def _give_up(run: Run, error: Diverged, advice: str) -> NoReturn:
    """If a resume would only apply the latest manual change again and diverge again, undo that change first."""
    pinned = run.steering.pinned
    if pinned is not None and run.saved == (pinned, True):
        changes = [str(o.command) for o in run.steering.in_force if (o.step, o.by) == (pinned, orders.USER)]
        run.rollback(Command(a="rollback", val=pinned), orders.ON_NAN)
        run.bulletin.acks()
        advice = f"The run is back at step {pinned}, from before `{changes[-1]}`. Start it again to go on from there."
    raise Diverged(f"{error} {advice}", error.step)
