"""Random numbers for whole-tensor augmentation that belong to each sample, whatever batch it is in."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtrain.errors import ConfigError
from dtrain.utils import seeding

_GOLDEN_GAMMA = -0x61C8864680B583EB  # SplitMix64's increment: 2**64 / the golden ratio, as a signed integer
_CALL_SHIFT = 40  # each call of a Draws method has a range of 2**40 counters


def _mix(x: Tensor) -> Tensor:
    """Hash 64-bit integers with SplitMix64's finaliser. torch's shifts are signed, hence the masks."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & (2**37 - 1))) * -0x6B2FB644ECCEEE15
    return x ^ ((x >> 31) & (2**33 - 1))


def sample_keys(indices: Tensor, seed: int, epoch: int) -> Tensor:
    """Return the key of each sample, from which all of its draws in this epoch are computed."""
    return _mix(indices * _GOLDEN_GAMMA + seeding.derive_seed(seed, epoch))


class Draws:
    """Random numbers for an augmentation. Each call gives a fresh tensor with a row per sample, on their device."""

    def __init__(self, keys: Tensor, fetch: Callable[[Tensor], Any] | None = None) -> None:
        self._keys = keys
        self._fetch = fetch
        self._calls = 0

    def _random_bits(self, *shape: int) -> Tensor:
        self._calls += 1
        counters = torch.arange(math.prod(shape), device=self._keys.device) + (self._calls << _CALL_SHIFT)
        return _mix(self._keys[:, None] + counters * _GOLDEN_GAMMA).view(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """Draw floats from 0 up to, but not including, 1."""
        return (self._random_bits(*shape) & (2**24 - 1)).float() / 2**24  # float32 has 24 significant bits

    def normal(self, *shape: int) -> Tensor:
        """Draw normally distributed floats, with mean 0 and standard deviation 1."""
        return torch.erfinv(self.uniform(*shape) * 2 - (1 - 2**-24)) * math.sqrt(2)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Draw integers from 0 up to, but not including, `high`."""
        return (self._random_bits(*shape) & (2**62 - 1)) % high

    def others(self) -> Any:
        """Draw a batch with a random other sample of the set for each, through the augmentations before this one."""
        if self._fetch is None:
            raise ConfigError("Mixing samples needs a data set that is held as tensors.")
        return self._fetch(self._random_bits())


Augment = Callable[[Any, Draws], Any]


def apply_augmentations(
    batch: Any, augmentations: Sequence[Augment], keys: Tensor, fetch: Callable[[int, Tensor], Any] | None = None
) -> Any:
    """Run a batch through each augmentation. `fetch(n, keys)` gives random samples that went through the first n."""
    states_before = _torch_rng_states(keys.device)
    for number, augment in enumerate(augmentations):
        fetch_others = None if fetch is None else partial(fetch, number)
        batch = augment(batch, Draws(_mix(keys + number), fetch_others))
    if not all(map(torch.equal, states_before, _torch_rng_states(keys.device))):
        raise ConfigError(
            "An augment function drew from torch's own generator, so the run could not be resumed exactly."
            " Use its second argument, as in draws.normal(...), or pass it as transform= to have it seeded per sample."
        )
    return batch


def _torch_rng_states(device: torch.device) -> list[Tensor]:
    """Return the states of the CPU's generator and the device's. The host keeps both, so reading does not wait."""
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states
