"""Undoing a step that raised before it reached the weights, so that the last complete step can be saved."""

import random

import numpy as np
import torch

from dtrain.checkpointing.app_state import AppState
from dtrain.estimator import Estimator, all_buffers
from dtrain.model.preserving import SMALL_BUFFER_NUMEL
from dtrain.state import digest
from dtrain.utils import private

_EVENTS_BEFORE_UPDATE = ("pre_epoch", "pre_step")


class StepUndo:
    """Keeps a copy of what a forward pass commonly changes: torch's RNG states and the small buffers.

    Of all else it only detects a change, and then the step cannot be undone.
    """

    def __init__(self, estimator: Estimator, app_state: AppState) -> None:
        self._app_state = app_state
        self._estimator = estimator
        device = estimator.device
        self._device_module = None if device.type == "cpu" else torch.get_device_module(device)
        self._small_buffers: list[torch.Tensor] = []
        self._buffer_copies: list[torch.Tensor] = []
        self._uncopied_state: object = None
        self._large_buffer_digests = self._digest_large_buffers()

    def after_sync(self) -> None:
        """Find the buffers anew, since anything may have changed at a sync point, and prepare for the next step."""
        self._small_buffers = [
            buffer for buffer in all_buffers(self._estimator) if buffer.numel() <= SMALL_BUFFER_NUMEL
        ]
        self._clone_buffers()
        self._uncopied_state = self._observe_uncopied_state()
        self.before_step()

    def before_step(self) -> None:
        """Copy the RNG states and the small buffers."""
        self._cpu_rng_state = torch.default_generator.get_state()
        if self._device_module:
            self._device_rng_state = self._device_module.get_rng_state(self._estimator.device)
        if self._small_buffers:
            try:
                with torch.no_grad():
                    private.foreach("copy_")(self._buffer_copies, self._small_buffers)
            except RuntimeError:  # a buffer has been resized in place, as a quantization observer's is
                self._clone_buffers()

    def _clone_buffers(self) -> None:
        self._buffer_copies = [buffer.detach().clone() for buffer in self._small_buffers]

    @torch.no_grad()
    def restore(self) -> bool:
        """Restore the state from before the step if that is possible, and return whether it was."""
        if not self._can_restore():
            return False
        torch.set_rng_state(self._cpu_rng_state)
        if self._device_module:
            self._device_module.set_rng_state(self._device_rng_state, self._estimator.device)
        for buffer, copy in zip(self._small_buffers, self._buffer_copies, strict=True):
            buffer.copy_(copy)
        return True

    def _can_restore(self) -> bool:
        attributes = self._app_state.attributes
        if self._uncopied_state != self._observe_uncopied_state():
            return False
        if attributes and attributes.changed_by(_EVENTS_BEFORE_UPDATE):
            return False
        if self._digest_large_buffers() != self._large_buffer_digests:
            return False  # they have changed since the start, so this step may have changed them too
        return [buffer.shape for buffer in self._small_buffers] == [copy.shape for copy in self._buffer_copies]

    def _digest_large_buffers(self) -> list[str]:
        return [
            digest.of_object(buffer) for buffer in all_buffers(self._estimator) if buffer.numel() > SMALL_BUFFER_NUMEL
        ]

    def _observe_uncopied_state(self) -> object:
        """A value that changes if a buffer is replaced, or if Python's or numpy's RNG is used."""
        buffer_ids = list(map(id, all_buffers(self._estimator)))
        _, keys, *position = np.random.get_state()
        return buffer_ids, random.getstate(), np.asarray(keys).tobytes(), position
