"""Everything that an estimator builds, on its device and the same on every rank."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain import criteria, seeding
from dtrain.cluster.batchnorm import synchronise_batchnorm
from dtrain.cluster.local import Cluster
from dtrain.config import context
from dtrain.config.resolve import Config
from dtrain.data import Data
from dtrain.data.connect import connect
from dtrain.engine import onednn_matmul
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, ignored_label
from dtrain.hooks import Hook, Monitor
from dtrain.metrics import named
from dtrain.parts import checks, finetune, layout
from dtrain.parts.average import Average
from dtrain.progress import Progress

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Parts:
    """`fresh` says that no checkpoint will be loaded. `data` stands in for `build_data`'s."""

    def __init__(
        self,
        kind: type[Estimator],
        config: Config,
        cluster: Cluster,
        device: torch.device,
        fresh: bool,
        data: Data | None = None,
    ) -> None:
        self.config, self.cluster, self.device = config, cluster, device
        self._half = _HALVES.get(config.ctx.precision)
        self.matmul_applies = device.type == "cpu" and not config.ctx.compile and config.ctx.precision == "fp32"
        seeding.seed(config.ctx.random_seed, device)
        checks.method_names(kind, Estimator)
        with context.ctx(**config.ctx):
            self.estimator = estimator = kind()
        estimator.device, estimator.progress, estimator.fresh = device, Progress(), fresh
        self.data = estimator.data = data or self._build("data", Data)
        connect(self.data, config, device, cluster)
        self._build_modules(fresh)
        self.optimizers = self._build_optimizers()
        self._build_metrics()
        self.curve = self._build("curve")
        hooks = self._build("hooks") or []
        self.hooks: list[Hook] = [hooks] if isinstance(hooks, Hook) else list(hooks)
        for hook in self.hooks:
            checks.method_names(type(checks.expect("build_hooks", hook, Hook)), Hook)
        self._place_modules()  # again, for those that the later methods made
        cluster.copy_from_chief(self.tensors())
        checks.optimizers(estimator, self.optimizers)
        checks.unused_settings(config, estimator, self.optimizers)
        if config.ctx.monitor:
            self.hooks.append(Monitor(config.ctx.monitor, config.ctx.monitor_steps))
        self.average: Average | None = None
        self.scalers = {
            name: torch.amp.GradScaler(device.type) for name in self.optimizers if self._half == torch.float16
        }
        self.set_modes()

    @property
    def progress(self) -> Progress:
        return self.estimator.progress

    def _build(self, what: str, kind: Any = object) -> Any:
        self.estimator.ctx = self.config.ctx
        with context.ctx(**self.config.ctx):
            return checks.expect(f"build_{what}", getattr(self.estimator, f"build_{what}")(), kind)

    def _build_modules(self, fresh: bool) -> None:
        ctx, estimator = self.config.ctx, self.estimator
        seeding.seed(ctx.random_seed, self.device)  # again, so that the weights do not depend on what the data drew
        model = self._build("model", nn.Module | Mapping)
        estimator.model = self.model = nn.ModuleDict(model) if isinstance(model, dict) else model
        estimator.loss_function = criteria.recognised(self._build("criterion"))
        self._place_modules()
        if any(nn.parameter.is_lazy(tensor) for tensor in self.tensors()) and self.data.train:
            with torch.no_grad():  # a pass gives lazy layers their shapes
                self.model.eval()
                estimator.step(self.data.train.peek())
        if ctx.init_from and fresh:
            weights = self.cluster.from_chief(lambda: finetune.read_weights(ctx.init_from))
            finetune.load_what_fits(self.model, weights, ctx.init_from)
        finetune.freeze(estimator.named_parameters(), ctx.freeze)

    def _place_modules(self) -> None:
        self.modules = self.estimator.modules()
        for module in self.modules.values():
            module.to(self.device)

    def _build_optimizers(self) -> dict[str, Optimizer]:
        built = self.estimator.optimizer = self._build("optimizer", Optimizer | Mapping)
        optimizers = dict(built) if isinstance(built, Mapping) else {"": built}
        return {name: checks.expect("build_optimizer", optimizer, Optimizer) for name, optimizer in optimizers.items()}

    def _build_metrics(self) -> None:
        wanted = self._build("metrics")
        self.sum_metrics: dict[str, named.Additive] = {}
        self.whole_metrics: dict[str, Any] = {}
        for name, metric in (wanted if isinstance(wanted, Mapping) else {name: name for name in wanted}).items():
            if isinstance(metric, str):
                metric = named.by_name(metric.rpartition("/")[2], self.estimator.pred, ignored_label(self.estimator))
            if isinstance(metric, named.Additive):
                self.sum_metrics[name] = metric
            elif callable(metric):
                self.whole_metrics[name] = metric.to(self.device) if isinstance(metric, nn.Module) else metric
            else:
                raise ConfigError(f"The metric {name} is not a name, a function or a torchmetrics object: {metric!r}.")

    def prepare(self, channels_last: bool | None, stack: ExitStack) -> None:
        """Choose the layout, unless the run has one, and make the modules ready for steps until `stack` closes."""
        ctx, cluster, train = self.config.ctx, self.cluster, self.data.train
        if ctx.data_format != "auto":
            channels_last = ctx.data_format == "channels_last"
        elif channels_last is None:
            channels_last = bool(train) and all(
                cluster.exchange(layout.probe(self.estimator, self.layers(), train, self.autocast))
            )
        self.channels_last = channels_last
        self.data.lay_out(channels_last)
        if ctx.sync_bn and cluster.size > 1 and train:
            train.require_samples_in_every_pass("sync_bn")
            for module in self.modules.values():
                synchronise_batchnorm(module, cluster)
        self.graphed = (
            ctx.compile and self.device.type == "cuda" and ctx.compile_mode in ("reduce-overhead", "max-autotune")
        )
        if self.graphed and ctx.accumulate > 1:
            raise self.config.mistake("compile_mode", "CUDA graphs overwrite the gradients that accumulate adds up")
        if ctx.compile:  # in place, so that the keys and the module's type stay as they are
            for module in self.model.values() if isinstance(self.model, nn.ModuleDict) else [self.model]:
                module.compile(mode=ctx.compile_mode)
        onednn = self.matmul_applies and onednn_matmul.preferred(ctx.matmul)
        self.products = stack.enter_context(closing(onednn_matmul.Products(onednn, cluster, ctx.accumulate)))
        if not cluster.is_chief:
            seeding.seed(seeding.derive(ctx.random_seed, cluster.rank), self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._half is None else torch.autocast(self.device.type, self._half)

    def averaged(self) -> AbstractContextManager[None]:
        return nullcontext() if self.average is None else self.average.applied()

    def layers(self) -> list[nn.Module]:
        return [layer for module in self.modules.values() for layer in module.modules()]

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self.modules.values() for buffer in module.buffers()]

    def tensors(self) -> list[Tensor]:
        return [*self.estimator.named_parameters().values(), *self.buffers()]

    def set_modes(self) -> None:
        """Training mode, except for frozen norm layers and for other modules that are wholly frozen, like a teacher."""
        groups = (group for optimizer in self.optimizers.values() for group in optimizer.param_groups)
        trained = {param for group in groups for param in group["params"] if param.requires_grad}
        for module in self.modules.values():
            params = list(module.parameters())
            module.train(module is self.model or not params or any(param in trained for param in params))
            finetune.hold_frozen_statistics(module, trained)

    @contextmanager
    def aside(self, label: str) -> Iterator[None]:
        """Random streams that are the same each time, and leave training's alone."""
        with seeding.undisturbed(self.device):
            seeding.seed(seeding.derive(self.config.ctx.random_seed, label, self.cluster.rank), self.device)
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, with the averaged weights and the chief's buffers. Training goes on afterwards as if unbroken."""
        modes = {layer: layer.training for layer in self.layers()}
        own = {buffer: buffer.clone() for buffer in self.buffers()}
        with self.aside("valid"), torch.no_grad():
            try:
                with self.averaged():
                    self.cluster.copy_from_chief(self.buffers())
                    for module in self.modules.values():
                        module.eval()
                    yield
            finally:
                for buffer, value in own.items():
                    buffer.copy_(value)
                for layer, mode in modes.items():
                    layer.training = mode
