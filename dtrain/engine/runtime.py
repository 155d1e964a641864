"""How the model runs on this machine and this cluster."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster import batchnorm, gathering
from dtrain.cluster.local import Cluster
from dtrain.cluster.reducer import Reducer
from dtrain.config.config import Config
from dtrain.data.splits.base import Batch
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, all_layers
from dtrain.model import blocks, onednn_matmul
from dtrain.model.activation_checkpointing import checkpoint_activations
from dtrain.model.compiling import compile_model
from dtrain.probes import layout
from dtrain.probes.division import DivisionGuard
from dtrain.sharding import Sharding
from dtrain.sharding.update import ReplicatedOnly
from dtrain.utils import seeding

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LEAST_OWN_SAMPLES = 32  # in a rank's pass, for BatchNorm to do without the other ranks'
_NOTHING = nullcontext()


class Runtime:
    """Owns autocast, the layout, compiling, matrix kernels, BatchNorm's statistics and the gradient exchange.

    All that it does to the process and the model is undone when `undo` closes. `channels_last` is the layout that
    the run has chosen before, if it has.
    """

    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        estimator: Estimator,
        channels_last: bool | None,
        sharding: Sharding | None,
        undo: ExitStack,
    ) -> None:
        ctx, train = config.ctx, estimator.data.train
        self.cluster, self.device, self.sharding = cluster, estimator.device, sharding
        self._ctx, self._half = ctx, _HALVES.get(ctx.precision)
        self._reducers: dict[str, tuple[list[int], Reducer]] = {}  # with the ids of their parameters
        self._undo = undo
        graphs = ctx.compile_mode in ("reduce-overhead", "max-autotune")
        self.cuda_graphs = ctx.compile and self.device.type == "cuda" and graphs

        if ctx.data_format != "auto":
            channels_last = ctx.data_format == "channels_last"
        elif channels_last is None:
            can_be_tried = bool(train) and not sharding  # FSDP cannot take a backward pass back
            channels_last = can_be_tried and all(cluster.exchange(layout.probe(estimator, self.autocast)))
        self.channels_last = channels_last
        estimator.data.lay_out(channels_last)

        undo.enter_context(gathering.over(cluster))
        self._estimator, allowed = estimator, config.builtin("allow_coupling")
        self.division = DivisionGuard(estimator, cluster, self.autocast, bool(sharding), allowed)
        norms = [layer for layer in all_layers(estimator) if isinstance(layer, batchnorm.KINDS)]
        self._statistics = None
        if norms and cluster.size > 1 and train:
            few = train.batch_size / cluster.size / ctx.accumulate < LEAST_OWN_SAMPLES
            if ctx.sync_bn or (ctx.sync_bn is None and few):
                self._statistics = undo.enter_context(batchnorm.SharedStatistics(cluster).on(norms))

        if config.builtin("checkpoint_activations"):
            found = sharding.blocks if sharding else blocks.find(estimator.modules(), config.builtin("shard_blocks"))
            if not found:
                raise config.mistake("checkpoint_activations", "the model has no list of layers. Name its shard_blocks")
            checkpoint_activations(found.values(), all_layers(estimator), self.device, undo)

        if ctx.compile:
            compile_model(estimator.model, ctx.compile_mode, undo)

        onednn = onednn_matmul.applies(ctx, self.device) and onednn_matmul.preferred(ctx.matmul)
        self.matmul = undo.enter_context(closing(onednn_matmul.Router(onednn, cluster, lambda: estimator.ctx)))

    @property
    def shares_statistics(self) -> bool:
        return self._statistics is not None

    def check_division(self, passes: int) -> None:
        """Raises ConfigError unless the ranks can each cut their share of a step into so many passes."""
        data, ranks = self._estimator.data, self.cluster.size
        if self.cuda_graphs and passes > 1:
            raise ConfigError("The CUDA graphs of this compile_mode overwrite the gradients that accumulate adds up.")
        gathers = self.division.check(passes).gathers
        if ranks > 1 and (gathers or (self.shares_statistics and self._ctx.sync_bn)):
            present = data.placement.accumulate
            data.set_accumulate(passes)
            try:
                data.train.require_samples_in_every_pass("dt.gather" if gathers else "sync_bn")
            finally:
                data.set_accumulate(present)

    def around_step(self, batch: Batch) -> AbstractContextManager[None]:
        return self.matmul.around_step() if self._statistics is None else self._sharing(batch, self._statistics)

    @contextmanager
    def _sharing(self, batch: Batch, statistics: batchnorm.SharedStatistics) -> Iterator[None]:
        """A batch that is too short for every rank has each one's own statistics."""
        statistics.enabled = len(set(self.cluster.exchange(len(batch.passes)))) == 1
        try:
            with self.matmul.around_step():
                yield
        finally:
            statistics.enabled = False

    def autocast(self) -> AbstractContextManager[Any]:
        """Around each pass."""
        if self.cuda_graphs:  # or a second call of the model would overwrite the outputs of the first
            torch.compiler.cudagraph_mark_step_begin()
        return _NOTHING if self._half is None else torch.autocast(self.device.type, self._half)

    def scaler(self) -> torch.amp.GradScaler | None:
        """A new one for an optimizer, if the precision needs it."""
        return torch.amp.GradScaler(self.device.type) if self._half == torch.float16 else None

    def around_passes(self) -> AbstractContextManager[None]:
        """Around the forward and backward passes that a rank makes for one update."""
        return self.sharding.lockstep.training() if self.sharding else _NOTHING

    def reducer(self, name: str, params: Sequence[Tensor]) -> Reducer | None:
        """What sums the gradients of one optimizer over the ranks, if there are several."""
        if self.cluster.size == 1:
            return None
        trained = [param for param in params if param.requires_grad]
        known, reducer = self._reducers.get(name, ([], None))
        if reducer is None or list(map(id, trained)) != known:
            if reducer is not None:
                reducer.close()
            reducer = (ReplicatedOnly if self.sharding else Reducer)(self.cluster, trained, self._ctx.fp16_allreduce)
            self._reducers[name] = list(map(id, trained)), reducer
            self._undo.callback(lambda: self._reducers[name][1].close())
        return reducer

    def stand_by(self, batch: Batch) -> None:
        """After a rank's passes over a batch without gradients: serve the ranks that have more of them."""
        if self.sharding:
            self.sharding.lockstep.stand_by()
        elif batch.last:
            gathering.stand_by(self.cluster)

    @contextmanager
    def isolated_rng(self, label: str) -> Iterator[None]:
        """Random streams that are the same each time, and leave training's alone."""
        with seeding.undisturbed(self.device):
            seeding.seed(seeding.derive(self._ctx.random_seed, label, self.cluster.rank), self.device)
            yield
