"""The ways to a quicker step that a run takes by rule. Those that move the last bits are stored with it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from dtrain.cluster.local import Cluster
from dtrain.config.opt import Opt
from dtrain.estimator import Estimator
from dtrain.parts import layout, pooling, products, trial
from dtrain.run.folder import Stored


class Shortcuts(NamedTuple):
    channels_last: bool
    products: frozenset[products.Shape]  # that go through oneDNN


def choose(estimator: Estimator, cluster: Cluster, autocast: trial.Autocast, stored: Stored | None) -> Shortcuts:
    """The same on every rank. One trial pass serves both choices, unless channels-last fails it."""
    ctx, data = estimator.ctx, estimator.data
    possible = products.possible(ctx, estimator.device, estimator.named_parameters().values())
    onednn = all(cluster.exchange(possible and products.preferred(ctx)))
    shapes = _kept(stored, ctx, cluster) if onednn else set()
    noting, tried = onednn and not shapes, False
    with products.noted(shapes) if noting else nullcontext():
        if ctx.data_format != "auto":
            channels_last = ctx.data_format == "channels_last"
        elif stored:
            channels_last = stored.channels_last
        else:
            tried = channels_last = bool(data.train) and all(cluster.exchange(layout.probe(estimator, autocast)))
        if noting and not tried:
            with suppress(Exception):  # the first real step raises what is the estimator's fault
                batches = (trial.first_pass(split, channels_last) for split in (data.train, data.valid))
                trial.run(estimator, autocast, *batches)
    return Shortcuts(channels_last, frozenset().union(*cluster.exchange(shapes)))


def _kept(stored: Stored | None, ctx: Opt, cluster: Cluster) -> set[products.Shape]:
    """A run's shapes hold for as long as its batches are cut in the same way."""
    if stored and (stored.workers, stored.values.get("accumulate")) == (cluster.size, ctx.accumulate):
        return set(stored.products)
    return set()


@contextmanager
def taken(shortcuts: Shortcuts, estimator: Estimator) -> Iterator[None]:
    eager_cpu = estimator.device.type == "cpu" and not estimator.ctx.compile
    layers = [layer for module in estimator.modules().values() for layer in module.modules() if eager_cpu]
    with products.through_onednn(shortcuts.products), pooling.pooled_first(layers):
        yield
