"""Taking FSDP off a layer again, for which torch has no call."""

from collections.abc import Callable

from torch import nn

from dtrain.utils import private


class Unsharded:
    """A layer's class, attributes and hooks before FSDP."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._class = layer, type(layer)
        self._tables = [(table, set(table)) for table in (vars(layer), *private.hook_tables(layer))]

    def added(self) -> Callable[[], None]:
        """The function returned removes what has been added up to now."""
        new = [(table, key) for table, known in self._tables for key in table.keys() - known]

        def remove() -> None:
            for table, key in new:
                table.pop(key, None)
            private.forget_fsdp_state(self._layer)
            self._layer.__class__ = self._class

        return remove
