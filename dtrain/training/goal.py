"""What a run aims at: the metric that picks its best, and the limits that end it."""

from dtrain.metrics.named import direction
from dtrain.parts.parts import Parts


def check(parts: Parts) -> None:
    config = parts.config
    if config.ctx.best_metric and not mode(parts):
        raise config.mistake("best_metric", "dtrain cannot tell which way it improves. Give best_mode = min or max")
    if config.ctx.patience and not parts.data.valid:
        raise config.mistake("patience", "it counts validations, and the data has no valid split")


def metric(parts: Parts) -> str:
    """As set, or else the first validation set's top1 or loss."""
    label, chosen = next(iter(parts.data.valid_sets), ""), parts.config.ctx.best_metric
    names = [chosen] if chosen else ["top1", "loss"]
    options = (option for name in names for option in (name, f"{label}/{name}"))
    expected = chosen or ("top1" if "top1" in parts.sum_metrics else "loss")
    return next((option for option in options if option in parts.progress.valid), expected)


def mode(parts: Parts) -> str | None:
    return parts.config.ctx.best_mode or direction(metric(parts))


def reached(parts: Parts) -> str:
    """The limit that the run has reached, if any."""
    ctx, progress = parts.estimator.ctx, parts.progress
    counts = {"max_ep": progress.epoch, "max_steps": progress.step, "patience": progress.stale}
    return next((limit for limit, count in counts.items() if ctx[limit] and count >= ctx[limit]), "")
