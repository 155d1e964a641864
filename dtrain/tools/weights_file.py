"""A model's weights as a safetensors file."""

from pathlib import Path

from torch import Tensor

from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.extras import require
from dtrain.storage.module_state import unwrapped_state_dict


def write_safetensors(estimator: Estimator, about: str, path: Path) -> None:
    """Write the weights of all modules but the loss. Those outside the model have their attribute's name in front.

    Tied weights are written once, as `safetensors.torch.load_model` expects. The metadata has the other names.
    """
    tensors = {}
    metadata = {"format": "pt", "dtrain": about}
    names_by_memory: dict[tuple[object, ...], str] = {}
    for name, tensor in _named_weights(estimator).items():
        memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        first = names_by_memory.setdefault(memory, name) if tensor.numel() else name
        if first == name:
            tensors[name] = tensor.to("cpu", copy=True).contiguous()  # a copy, since it may be part of a larger one
        else:
            metadata[name] = first
    require("safetensors.torch", "Export to safetensors").save_file(tensors, path, metadata)


def _named_weights(estimator: Estimator) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for owner, module in estimator.modules().items():
        prefix = "" if owner == "model" else f"{owner}."
        if owner != "loss_function":
            weights |= {prefix + name: value for name, value in unwrapped_state_dict(module).items()}
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise ConfigError(
                f"safetensors holds only tensors, and the model's {name} is a {type(value).__name__}. Export to a .pt2"
                " file, or copy the run's model_best.pt."
            )
    return weights
