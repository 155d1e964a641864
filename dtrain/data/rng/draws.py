"""Random numbers for whole-tensor augmentation that belong to each sample, whatever batch it is in."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtrain.errors import ConfigError
from dtrain.utils import seeding

_GOLDEN = -0x61C8864680B583EB  # 2**64 / the golden ratio, as a signed integer


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser. torch shifts are signed, hence the masks."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & (2**37 - 1))) * -0x6B2FB644ECCEEE15
    return x ^ ((x >> 31) & (2**33 - 1))


def sample_keys(rows: Tensor, seed: int, epoch: int) -> Tensor:
    return _mix(rows * _GOLDEN + seeding.derive(seed, epoch))


class Draws:
    """Each call gives a fresh tensor whose first dimension is the samples, on their device."""

    def __init__(self, keys: Tensor, fetch: Callable[[Tensor], Any] | None = None) -> None:
        self._keys, self._fetch, self._calls = keys, fetch, 0

    def _bits(self, *shape: int) -> Tensor:
        self._calls += 1
        counters = torch.arange(math.prod(shape), device=self._keys.device) + (self._calls << 40)
        return _mix(self._keys[:, None] + counters * _GOLDEN).view(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """From 0 up to, but not including, 1."""
        return (self._bits(*shape) & (2**24 - 1)).float() / 2**24

    def normal(self, *shape: int) -> Tensor:
        """With mean 0 and standard deviation 1."""
        return torch.erfinv(self.uniform(*shape) * 2 - (1 - 2**-24)) * math.sqrt(2)

    def integers(self, high: int, *shape: int) -> Tensor:
        """From 0 up to, but not including, `high`."""
        return (self._bits(*shape) & (2**62 - 1)) % high

    def others(self) -> Any:
        """A batch with a random other sample of the set for each, through the augmentations before this one."""
        if self._fetch is None:
            raise ConfigError("Mixing samples needs a data set that is held as tensors.")
        return self._fetch(self._bits())


Augment = Callable[[Any, Draws], Any]


def augmented(
    batch: Any, steps: Sequence[Augment], keys: Tensor, fetch: Callable[[int, Tensor], Any] | None = None
) -> Any:
    """Run a batch through each step. `fetch(n, keys)` gives random samples that went through the first n."""
    before = _torch_states(keys.device)
    for number, step in enumerate(steps):
        others = None if fetch is None else lambda keys, number=number: fetch(number, keys)
        batch = step(batch, Draws(_mix(keys + number), others))
    if not all(map(torch.equal, before, _torch_states(keys.device))):
        raise ConfigError(
            "An augment function drew from torch's own generator, so the run could not be resumed exactly."
            " Use its second argument, as in draws.normal(...), or pass it as transform= to have it seeded per sample."
        )
    return batch


def _torch_states(device: torch.device) -> list[Tensor]:
    """Of the CPU's generator and the device's. The host keeps both, so reading them does not wait."""
    own = [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]
