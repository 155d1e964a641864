"""Taking FSDP off a layer again, for which torch has no call."""

from collections.abc import Callable

from torch import nn


class Unsharded:
    """A layer's class, attributes and hooks before FSDP."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._class = layer, type(layer)
        hooks = (table for name, table in vars(layer).items() if "_hooks" in name and isinstance(table, dict))
        self._tables = [(table, set(table)) for table in (vars(layer), *hooks)]

    def added(self) -> Callable[[], None]:
        """The function returned removes what has been added up to now."""
        new = [(table, key) for table, known in self._tables for key in table.keys() - known]

        def remove() -> None:
            from torch.distributed._composable_state import _module_state_mapping

            for table, key in new:
                table.pop(key, None)
            _module_state_mapping.pop(self._layer, None)
            self._layer.__class__ = self._class

        return remove
