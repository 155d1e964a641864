"""Noticing the hooks that users register with torch in mid-run, which a graph that was traced before would skip."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from dtrain import optim
from dtrain.estimator import Estimator, all_layers
from dtrain.utils import private


class TorchHooks:
    """`on_layers` describes the layers' hooks. `around_update` is whether the weights or the optimizers have any."""

    def __init__(self, estimator: Estimator, optimizers: Sequence[Optimizer]) -> None:
        self._estimator = estimator
        self._optimizers = optimizers
        self.on_layers = ""
        self.around_update = False
        self._tables: list[dict[Any, Any]] = []  # those that hold a hook
        self._token: object = None

    def refresh(self) -> None:
        """Look for hooks again if any has been registered or removed."""
        if self._token == self._change_token():
            return
        by_layer = [private.global_hook_tables(), *map(private.hook_tables, all_layers(self._estimator))]
        counts = {number: list(map(len, tables)) for number, tables in enumerate(by_layer) if any(tables)}
        self.on_layers = f"hooks: {counts}"
        of_update = [table for optimizer in self._optimizers for table in private.step_hook_tables(optimizer)]
        for param in (param for optimizer in self._optimizers for param in optim.parameters(optimizer)):
            of_update += filter(None, (private.gradient_hooks(param), private.post_accumulate_hooks(param)))
        self.around_update = any(of_update)
        self._tables = [table for tables in (*by_layer, of_update) for table in tables if table]
        self._token = self._change_token()

    def forget(self) -> None:
        """Have the next `refresh` look, since a restore puts hooks back without registering them."""
        self._token = None

    def _change_token(self) -> object:
        return RemovableHandle.next_id, sum(map(len, self._tables))
