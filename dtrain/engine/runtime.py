"""How the model runs on this machine and this cluster."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster import batchnorm, gathering
from dtrain.cluster.local import Cluster
from dtrain.cluster.reducer import Reducer
from dtrain.cluster.shortage import Phase, Shortage, all_failed_alike
from dtrain.compiling.compiler import Level, Limit, StepCompiler
from dtrain.config.config import Config
from dtrain.data.splits.base import Batch
from dtrain.engine.division_guards import DivisionGuards
from dtrain.estimator import Estimator, all_layers, has_own_optimize
from dtrain.model import blocks, onednn_matmul
from dtrain.model.activation_checkpointing import checkpoint_activations
from dtrain.probes import layout
from dtrain.probes.division import DivisionGuard, require_samples_in_every_pass
from dtrain.run import identity
from dtrain.sharding import Sharding
from dtrain.sharding.arithmetic import WholeTensorArithmetic
from dtrain.sharding.update import ReplicatedReducer
from dtrain.state import digest
from dtrain.state.code import CodeDigests
from dtrain.update import Objective
from dtrain.utils import seeding
from dtrain.utils.memory import is_out_of_memory, release_frames

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MIN_SAMPLES_FOR_LOCAL_BN = 32  # in a rank's pass, for BatchNorm to do without the other ranks'
_NO_CONTEXT = nullcontext()


class Runtime:
    """Sets up autocast, the layout, compiling, matrix kernels, BatchNorm's statistics and the gradient all-reduce.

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
        self._ctx = ctx = config.ctx
        self._estimator = estimator
        self._undo = undo
        self.cluster = cluster
        self.device = estimator.device
        self.sharding = sharding
        self._autocast_dtype = _AUTOCAST_DTYPES.get(ctx.precision)
        self._reducers: dict[str, tuple[list[int], Reducer]] = {}  # by optimizer, with the ids of its parameters

        self.channels_last = self._choose_layout(channels_last)
        estimator.data.set_channels_last(self.channels_last)
        self.gather_scope = undo.enter_context(gathering.using_cluster(cluster))
        allowed = config.builtin("allow_coupling")
        self.division = DivisionGuards(
            estimator, partial(DivisionGuard, estimator, cluster, self.autocast, bool(sharding), allowed)
        )
        self._sync_bn = self._share_batchnorm_statistics()
        if config.builtin("checkpoint_activations"):
            self._checkpoint_activations(config)
        onednn = onednn_matmul.is_applicable(ctx, self.device) and onednn_matmul.is_preferred(ctx.matmul)
        router = onednn_matmul.Router(onednn, cluster, lambda: estimator.data.placement.accumulate)
        self.matmul = undo.enter_context(closing(router))
        self.compiler = self._make_compiler(config) if ctx.compile else None

    def _make_compiler(self, config: Config) -> StepCompiler:
        limit = Limit()
        if self.shares_statistics:
            limit = Limit(Level.MODEL, "the ranks share BatchNorm's statistics")
        elif config.builtin("checkpoint_activations"):
            limit = Limit(Level.MODEL, "it recomputes activations")
        app = type(self._estimator)
        methods = CodeDigests(user_objects=[app])
        methods.add("the step", [app.step, app.unpack, app.forward, app.criterion])
        code = digest.of_object([methods.digests, identity.describe_as_built(self._estimator).code])
        return StepCompiler(self._estimator, limit, code, self.matmul.enabled, self._undo)

    def _choose_layout(self, chosen_before: bool | None) -> bool:
        """Whether batches are to be channels-last."""
        if self._ctx.data_format != "auto":
            return self._ctx.data_format == "channels_last"
        if chosen_before is not None:
            return chosen_before
        if not self._estimator.data.train or self.sharding:  # FSDP cannot take a backward pass back
            return False
        if has_own_optimize(self._estimator):  # whose functions are not known before it runs
            return False
        return all(self.cluster.all_gather(layout.supports_channels_last(self._estimator, self.autocast)))

    def _share_batchnorm_statistics(self) -> batchnorm.SyncBatchNormMode | None:
        """Have the ranks share BatchNorm's statistics, if `sync_bn` says so or each has too few samples."""
        norms = [layer for layer in all_layers(self._estimator) if isinstance(layer, batchnorm.LAYER_TYPES)]
        train = self._estimator.data.train
        if not (norms and self.cluster.size > 1 and train):
            return None
        wanted = self._ctx.sync_bn
        if wanted is None:
            wanted = train.batch_size / self.cluster.size / train.passes < MIN_SAMPLES_FOR_LOCAL_BN
        return self._undo.enter_context(batchnorm.SyncBatchNormMode(self.cluster).patching(norms)) if wanted else None

    def _checkpoint_activations(self, config: Config) -> None:
        if self.sharding:
            found = self.sharding.blocks
        else:
            found = blocks.find(self._estimator.modules(), config.builtin("shard_blocks"))
        if not found:
            raise config.setting_error(
                "checkpoint_activations", "the model has no list of layers. Name its shard_blocks"
            )
        checkpoint_activations(found.values(), all_layers(self._estimator), self.device, self._undo)

    @property
    def shares_statistics(self) -> bool:
        return self._sync_bn is not None

    def check_division(self, passes: int) -> None:
        """Raise ConfigError unless the ranks can each cut their share of a step into so many passes."""
        self.division.check(passes)
        if self.shares_statistics and self._ctx.sync_bn:
            require_samples_in_every_pass(self._estimator.data, passes, "sync_bn")

    def around_step(self, batch: Batch) -> AbstractContextManager[None]:
        """The context of a whole training step."""
        return self.matmul.around_step() if self._sync_bn is None else self._with_sync_bn(batch, self._sync_bn)

    @contextmanager
    def _with_sync_bn(self, batch: Batch, statistics: batchnorm.SyncBatchNormMode) -> Iterator[None]:
        """Share the statistics in this step, unless its batch is too short to give every rank every pass."""
        statistics.enabled = len(set(self.cluster.all_gather(len(batch.passes)))) == 1
        try:
            with self.matmul.around_step():
                yield
        finally:
            statistics.enabled = False

    def autocast(self) -> AbstractContextManager[Any]:
        """The context of each forward pass."""
        return _NO_CONTEXT if self._autocast_dtype is None else torch.autocast(self.device.type, self._autocast_dtype)

    def scaler(self) -> torch.amp.GradScaler | None:
        """A new GradScaler for an optimizer, if the precision needs it."""
        return torch.amp.GradScaler(self.device.type) if self._autocast_dtype == torch.float16 else None

    def around_passes(self) -> AbstractContextManager[Any]:
        """The context of the forward and backward passes that a rank makes for one update."""
        if self.sharding:
            return self.sharding.lockstep.training()
        return self.compiler.around_passes if self.compiler else _NO_CONTEXT

    def around_users_update(self) -> AbstractContextManager[Any]:
        """The context of code that is not dtrain's, and that computes with the weights and their gradients."""
        return WholeTensorArithmetic() if self.sharding else _NO_CONTEXT

    def runnable(self, objective: Objective) -> Objective:
        """An objective whose function can be called on a sharded model, as `step` can."""
        if self.sharding and objective.function:
            return objective._replace(function=self.sharding.lockstep.as_step_method(objective.function))
        return objective

    def reducer(self, name: str, params: Sequence[Tensor]) -> Reducer | None:
        """The Reducer that sums the gradients of one optimizer over the ranks, if there are several."""
        if self.cluster.size == 1:
            return None
        trained = [param for param in params if param.requires_grad]
        ids, reducer = self._reducers.get(name, ([], None))
        if reducer is None or list(map(id, trained)) != ids:
            if reducer is not None:
                reducer.close()
            reducer_class = ReplicatedReducer if self.sharding else Reducer
            reducer = reducer_class(self.cluster, trained, self._ctx.fp16_allreduce)
            self._reducers[name] = list(map(id, trained)), reducer
            self._undo.callback(lambda: self._reducers[name][1].close())
        return reducer

    def sit_out(self, error: Exception, phase: Phase, may_gather: bool = False) -> Shortage:
        """Take note that a pass has run out of memory on one of several ranks, or else raise its error.

        A pass with collectives of its own can be left only if every rank leaves it at the same place.
        """
        if self.cluster.size == 1 or not is_out_of_memory(error):
            raise error
        release_frames(error)
        has_collectives = may_gather or self.gather_scope.used or (phase == "train" and self.shares_statistics)
        if has_collectives and not all_failed_alike(error, self.cluster):
            raise error
        shortage = Shortage.of(error, self._estimator.progress.step, phase)
        if self.sharding:
            self.sharding.lockstep.leave_pass(error, shortage)
        return shortage

    def stand_by(self, batch: Batch) -> None:
        """Serve the collectives of ranks that have more passes, after this one's over a batch without gradients."""
        if self.sharding:
            self.sharding.lockstep.shadow_remaining_passes()
        elif batch.last:
            gathering.shadow_remaining_gathers(self.cluster)

    @contextmanager
    def isolated_rng(self, label: str) -> Iterator[None]:
        """Seed the RNGs the same way each time, and give training's states back afterwards."""
        with seeding.fork_rng(self.device):
            seeding.seed(seeding.derive_seed(self._ctx.random_seed, label, self.cluster.rank), self.device)
            yield
