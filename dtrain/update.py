"""The estimator's way to the engine, which makes its updates and provides some of its attributes."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, Self, TypeVar, overload

from torch import Tensor

from dtrain.data.splits.base import Batch
from dtrain.errors import ConfigError

SERVICES = "_dtrain_services"  # an estimator's attribute

T = TypeVar("T")
StepFunction = Callable[[Any], Any]  # takes a pass's inputs, and returns what `step` may


class Objective(NamedTuple):
    """A loss whose gradient is computed, and the optimizer that it is for."""

    function: StepFunction | None = None  # None for `step`
    optimizer: str = ""  # the name, if the optimizers have names


class WholeBatch:
    """A step's batch as `optimize` gets it. Its samples lie in several passes and ranks, so it cannot be read."""

    __slots__ = ("batch",)

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @property
    def local_passes(self) -> list[Any]:
        """What `step` would be given in each of this rank's passes. Code that reads it depends on that division."""
        return [inputs for inputs, _ in self.batch.passes]

    def __getitem__(self, key: Any) -> NoReturn:
        raise ConfigError(
            "The batch that optimize gets stands for the samples of all ranks and passes, and cannot be read. Pass it"
            " on with a function that reads the samples, as in self.compute_gradients(batch, self.my_loss)."
        )


class Updater(Protocol):
    """The part of the engine that `compute_gradients` and `apply_gradients` reach."""

    def compute_gradients(self, given: Any, function: StepFunction | None, name: str) -> Tensor: ...

    def apply_gradients(self) -> None: ...


class Services:
    """What the engine has attached to an estimator. A copy of the estimator, as for a loader worker, has none of it."""

    def __init__(self) -> None:
        self.providers: dict[str, Callable[[], Any]] = {}  # of each `Provided` attribute
        self._updater: Updater | None = None

    @property
    def updater(self) -> Updater:
        if self._updater is None:
            raise ConfigError("compute_gradients and apply_gradients can be called only inside optimize.")
        return self._updater

    @updater.setter
    def updater(self, updater: Updater) -> None:
        self._updater = updater

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Services, ()


def services(estimator: Any) -> Services:
    attributes = vars(estimator)
    if SERVICES not in attributes:
        attributes[SERVICES] = Services()
    return attributes[SERVICES]


class Unavailable(ConfigError, AttributeError):
    """The engine cannot provide an attribute of the estimator in this run, or not yet."""


class Provided(Generic[T]):
    """An attribute of the estimator that the engine provides, unless the app has set one of that name itself."""

    def __init__(self, doc: str) -> None:
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, estimator: None, owner: type) -> Self: ...

    @overload
    def __get__(self, estimator: object, owner: type) -> T: ...

    def __get__(self, estimator: object, owner: type) -> Any:
        if estimator is None:
            return self
        provider = services(estimator).providers.get(self._name)
        if provider is None:
            raise Unavailable(f"self.{self._name} is not known yet, while the estimator is being built.")
        return provider()
