"""`Estimator.averaged_model`: the model with its averaged weights, and no second copy of it."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.errors import ConfigError
from dtrain.model.preserving import modes_preserved

Means = Callable[[], Mapping[Tensor, Tensor]]  # the average of each of the model's tensors that has one

_WITHOUT_EFFECT = ("eval", "train", "requires_grad_")  # a teacher is in eval mode and has no gradients anyway
_CHANGING = ("to", "cpu", "cuda", "half", "float", "double", "bfloat16", "apply", "load_state_dict", "zero_grad")


class AveragedView:
    """Stands for a module. Calling it, a layer or a method of it uses the averaged weights, in eval mode.

    No gradient is recorded.
    """

    def __init__(self, module: nn.Module, means: Means) -> None:
        self._module = module
        self._means = means

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as what `copy` looks for on an object that it has yet to fill
            raise AttributeError(name)
        if name in _WITHOUT_EFFECT:
            return lambda *args, **kwargs: self
        if name in _CHANGING or name.startswith("register_"):
            raise ConfigError(f"averaged_model shares the model's layers, so its {name} would change the model too.")
        return self._view_of(getattr(self._module, name))

    def __getitem__(self, key: Any) -> Any:
        return self._view_of(self._module[key])  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return map(self._view_of, self._module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self._module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def _view_of(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return AveragedView(value, self._means)
        if isinstance(value, Tensor):
            return self._means().get(value, value).detach().to(value.dtype)
        if type(value) is tuple:  # such as a name with its layer
            return tuple(map(self._view_of, value))
        if getattr(value, "__self__", None) is self._module:
            return partial(self._call_method, value)
        return value

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method, and give views of any layers and weights that it returns, as `children` does."""
        result = self._call(method, *args, **kwargs)
        if isinstance(result, Iterator | ValuesView | ItemsView):
            return map(self._view_of, result)
        return self._view_of(result) if isinstance(result, nn.Module | nn.Parameter) else result

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), modes_preserved(self._module.modules()), _swapped_in(self._means()):
            self._module.eval()
            return function(*args, **kwargs)


@contextmanager
def _swapped_in(means: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Point each tensor at its mean's memory. That copies nothing, and leaves the student's graph valid."""
    originals = [(tensor, tensor.data) for tensor in means]
    # Autocast keeps its casts of parameters, so it would give the student's to the teacher, and the other way round.
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        for tensor, mean in means.items():
            tensor.data = mean.to(tensor.dtype)
        yield
    finally:
        for tensor, original in originals:
            tensor.data = original
        torch.set_autocast_cache_enabled(caches_casts)
