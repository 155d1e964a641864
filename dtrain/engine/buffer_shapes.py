"""Buffers that training makes or gives another shape, as a memory that it adds to."""

from typing import Any

import torch

from dtrain.estimator import Estimator, named_layers

Form = tuple[list[int], torch.dtype] | None  # None for a buffer that is registered as None


class BufferShapes:
    """Owns the shapes that the buffers were built with. Loading makes room for a checkpoint's values."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._first = self._forms()

    def _forms(self) -> dict[tuple[str, str], Form]:
        return {
            (name, key): None if buffer is None else (list(buffer.shape), buffer.dtype)
            for name, layer in named_layers(self._estimator).items()
            for key, buffer in layer._buffers.items()
        }

    def state_dict(self) -> dict[tuple[str, str], Any]:
        return {place: form for place, form in self._forms().items() if self._first.get(place, ()) != form}

    def load_state_dict(self, state: dict[tuple[str, str], Any]) -> None:
        layers, wanted = named_layers(self._estimator), self._first | state
        for name, key in (place for place in self.state_dict() | state if place[0] in layers):
            if (name, key) not in wanted:
                delattr(layers[name], key)
            else:
                form = wanted[name, key]
                layers[name]._buffers[key] = form and torch.zeros(form[0], dtype=form[1], device=self._estimator.device)
