"""Noticing that an own `optimize` does not update some weights, or updates them past `clip_norm`."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from dtrain import log
from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError
from dtrain.state import digest


class UpdateCheck:
    """Follows each optimizer for which `apply_gradients` has not been called yet. Every rank makes the same calls."""

    def __init__(self, parameters: Mapping[str, list[Tensor]], cluster: Cluster) -> None:
        self._parameters = parameters  # by the optimizer's name
        self._cluster = cluster
        self._first_digests: dict[str, str] | None = None  # of those that have not been seen to be updated
        self._computed: set[str] = set()  # those whose gradients have been computed
        self._steps = 0
        self._has_warned = False

    def before_step(self) -> None:
        if self._first_digests is None:
            self._first_digests = {name: self._digest(name) for name in self._parameters}

    def note_computed(self, name: str) -> None:
        self._computed.add(name)

    def note_applied(self, names: Iterable[str]) -> None:
        if self._first_digests:
            for name in names:
                self._first_digests.pop(name, None)

    def after_step(self, clips: bool) -> None:
        """Raise ConfigError if the run `clips` gradients, and `optimize` steps an optimizer without that."""
        self._steps += 1
        if not (clips and self._first_digests and self._steps.bit_count() == 1):
            return
        if self._computed & self._first_digests.keys() - set(self.idle()):
            raise ConfigError(
                "clip_norm has no effect, since optimize changes the weights without apply_gradients, which clips. Call"
                " that in place of the optimizer's step, or clip in optimize and leave clip_norm unset."
            )

    def idle(self) -> list[str]:
        """The names of the optimizers whose weights are still as they were before the first step."""
        unchanged = {name for name, first in (self._first_digests or {}).items() if self._digest(name) == first}
        return sorted(set.intersection(*self._cluster.all_gather(unchanged)))

    def forgotten(self) -> list[str]:
        """The names of the idle optimizers whose gradients have been computed."""
        return [name for name in self.idle() if name in self._computed]

    def after_epoch(self) -> None:
        """Warn once of weights that a whole epoch has not changed."""
        if self._has_warned or not (self._first_digests and self._computed):
            return
        self._has_warned = True
        for name in self.idle():
            whose = f"the weights of the optimizer {name}" if name else "the weights"
            call = "apply_gradients" if name in self._computed else f"compute_gradients with optimizer={name!r}"
            log.std.warning("optimize has not changed %s so far. It has never called %s.", whose, call)

    def _digest(self, name: str) -> str:
        return digest.of_object([shards.local(param).detach() for param in self._parameters[name]])
