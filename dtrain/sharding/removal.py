"""Taking FSDP off a layer again, for which torch has no call."""

from collections.abc import Callable

from torch import nn

from dtrain.utils import private


class LayerSnapshot:
    """A layer's class, attributes and hooks before FSDP."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._class = type(layer)
        self._tables = [(table, set(table)) for table in (vars(layer), *private.hook_tables(layer))]

    def make_remover(self) -> Callable[[], None]:
        """A function that restores the class, and removes the attributes and hooks that have been added up to now."""
        added = [(table, key) for table, old_keys in self._tables for key in table.keys() - old_keys]

        def remove() -> None:
            for table, key in added:
                table.pop(key, None)
            private.forget_fsdp_state(self._layer)
            self._layer.__class__ = self._class

        return remove
