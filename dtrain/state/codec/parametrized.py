"""The classes that torch makes for a layer whose weights are parametrized. They have no name to be found by."""

from torch import nn
from torch.nn.utils import parametrize


def describe_class(cls: type) -> tuple[type, list[str]] | None:
    """Return the layer's original class and the names of its parametrized tensors, or None for any other class."""
    if cls.__module__ != parametrize.__name__ or not cls.__name__.startswith("Parametrized"):
        return None
    return cls.__bases__[0], [name for name, member in vars(cls).items() if isinstance(member, property)]


def make_class(base: type[nn.Module], names: list[str]) -> type:
    """Create the parametrized class again, by having torch parametrize an empty layer."""
    layer = object.__new__(base)
    nn.Module.__init__(layer)
    for name in names:
        layer.register_parameter(name, nn.Parameter())
        parametrize.register_parametrization(layer, name, nn.Identity(), unsafe=True)
    return type(layer)
