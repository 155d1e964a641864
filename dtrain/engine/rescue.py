"""Taking back a step that raised before it reached the weights, so that the last whole one can be saved."""

import random

import numpy as np
import torch

from dtrain.engine.hook_runner import HookRunner
from dtrain.estimator import Estimator, all_buffers
from dtrain.model.preserving import SMALL_BUFFER
from dtrain.state import digest
from dtrain.utils import private

_BEFORE_THE_UPDATE = ("pre_epoch", "pre_step")


class StepUndo:
    """Owns a copy of what a forward pass commonly changes. Of all else, it only notices whether it has changed."""

    def __init__(self, estimator: Estimator, hooks: HookRunner) -> None:
        self._hooks = hooks
        self._estimator, device = estimator, estimator.device
        self._device_module = None if device.type == "cpu" else torch.get_device_module(device)
        self._buffers: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []
        self._rest: object = None
        self._large = self._digests_of_large()

    def after_sync(self) -> None:
        self._buffers = [buffer for buffer in all_buffers(self._estimator) if buffer.numel() <= SMALL_BUFFER]
        self._copy_anew()
        self._rest = self._look_at_rest()
        self.before_step()

    def before_step(self) -> None:
        self._cpu = torch.default_generator.get_state()
        if self._device_module:
            self._device = self._device_module.get_rng_state(self._estimator.device)
        if self._buffers:
            try:
                with torch.no_grad():
                    private.foreach("copy_")(self._copies, self._buffers)
            except RuntimeError:  # one has been resized in place, as a quantization observer's is
                self._copy_anew()

    def _copy_anew(self) -> None:
        self._copies = [buffer.detach().clone() for buffer in self._buffers]

    @torch.no_grad()
    def take_back(self) -> bool:
        """Returns whether the state is again that from before the step."""
        attributes = self._hooks.attributes
        if self._rest != self._look_at_rest() or (attributes and attributes.changed_by(_BEFORE_THE_UPDATE)):
            return False
        if self._digests_of_large() != self._large:  # they have changed before, so this step may have too
            return False
        if [buffer.shape for buffer in self._buffers] != [copy.shape for copy in self._copies]:
            return False
        torch.set_rng_state(self._cpu)
        if self._device_module:
            self._device_module.set_rng_state(self._device, self._estimator.device)
        for buffer, copy in zip(self._buffers, self._copies, strict=True):
            buffer.copy_(copy)
        return True

    def _digests_of_large(self) -> list[str]:
        return [digest.of(buffer) for buffer in all_buffers(self._estimator) if buffer.numel() > SMALL_BUFFER]

    def _look_at_rest(self) -> object:
        buffers = list(map(id, all_buffers(self._estimator)))
        _, keys, *position = np.random.get_state()
        return buffers, random.getstate(), np.asarray(keys).tobytes(), position
