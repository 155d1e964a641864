"""The model, with its input scaling, as a file that runs without dtrain: ONNX, a torch.export program, or weights."""

import inspect
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dtrain import log
from dtrain.errors import ConfigError, Error
from dtrain.estimator import Estimator
from dtrain.extras import require
from dtrain.run import data_outline
from dtrain.tools.inference import packs_targets, unpack_batch
from dtrain.tools.output import drafted, drafted_anew
from dtrain.tools.weights_file import write_safetensors
from dtrain.utils import nests, private, seeding

TRACED_SIZE = 2  # torch takes a size of 1 for a constant
CHECKED_SIZES = (1, 5)
TOLERANCE = 1e-3  # of an output's largest value

_HEADER_BYTES = 1024  # of a file, in which its signature is looked for

Runner = Callable[[Any], list[Tensor]]  # runs an exported file on a batch, and returns its outputs


class _Format(NamedTuple):
    """A file format's name, and a regular expression for how such a file begins."""

    name: str
    signature: bytes


_FORMATS_BY_SUFFIX = {
    # ir_version, and another field of a ModelProto
    ".onnx": _Format("ONNX", rb"\x08.[\x12\x1a\x22\x28\x32\x3a\x42]"),
    # a zip file, but not torch.save's
    ".pt2": _Format("a torch.export program", rb"PK\x03\x04(?!.{26}[^/]*/data\.pkl)"),
    ".safetensors": _Format("safetensors", rb".{4}\0{4}\{"),
}


class _Served(nn.Module):
    """The module that is exported: the data's normalization, and then the estimator's `forward`."""

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self.held = nn.ModuleList(estimator.modules().values())  # so that their weights count as this module's
        self.normalize = estimator.data.normalize
        self.run = estimator.forward

    def forward(self, input: Any) -> Any:
        return self.run(input if self.normalize is None else self.normalize(input))


def has_custom_export(cls: type[Estimator]) -> bool:
    """Whether the class has a method `export(self, output)`. An app may use the name for anything else."""
    method = getattr(cls, "export", None)
    return inspect.isfunction(method) and list(inspect.signature(method).parameters)[1:2] == ["output"]


def export_with_custom_method(estimator: Any, output: Path) -> Path:
    """Export with the estimator's `export` method. What that writes appears at `output` whole or not at all."""
    output = output.expanduser()
    with drafted_anew(output) as draft:
        type(estimator).export(estimator, draft)
        if not draft.exists():
            raise ConfigError(
                f"{type(estimator).__name__}.export wrote no file or folder at the path that it was given."
            )
        expected = _FORMATS_BY_SUFFIX.get(output.suffix.lower())
        if expected and not _begins_with(draft, expected.signature):
            raise ConfigError(
                f"output = {output}: what {type(estimator).__name__}.export writes is not {expected.name}, so it was"
                " not kept. Choose a name that fits what it writes."
            )
    log.std.info("The model is in %s.", output)
    return output


def _begins_with(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(signature, file.read(_HEADER_BYTES), re.DOTALL))


def is_weights_only(output: Path) -> bool:
    return output.suffix == ".safetensors"


def export(estimator: Estimator, output: Path, example: Any = None) -> Path:
    """Export the model in the format that the suffix of `output` chooses.

    A traced model appears only once it has given the model's output at other batch sizes than it was traced with.
    `example` is a batch of inputs to trace it with, in place of the data's.
    """
    output = output.expanduser()
    if is_weights_only(output):
        return _export_weights(estimator, output)
    write = {".onnx": _write_onnx, ".pt2": _write_program}.get(output.suffix)
    if write is None:
        raise ConfigError(
            f"output = {output}: end the name in .onnx for ONNX, in .pt2 for torch.export, or in .safetensors for the"
            " weights alone."
        )
    with drafted(output, b"dtrain") as draft:
        inputs = _example_from_data(estimator) if example is None else _checked_example(example)
        example, *checked_batches = (_resize_batch(inputs, size) for size in (TRACED_SIZE, *CHECKED_SIZES))
        with (
            _on_cpu(estimator, _Served(estimator).eval()) as model,
            torch.compiler.set_stance("force_eager"),
            _exporter_warnings_ignored(),
        ):
            _check_takes(model, example)
            run_exported = write(model, example, _metadata(estimator), draft)
            for size, batch in zip(CHECKED_SIZES, checked_batches, strict=True):
                _check_same_outputs(run_exported(batch), nests.tensors(model(batch)), size)
    if "valid_transform" in data_outline.sample_functions(estimator.data):
        log.std.warning("valid_transform is not part of the file: apply it to the inputs yourself.")
    shapes = ", ".join(map(_format_shape, nests.tensors(example)))
    log.std.info("The model is in %s, and gives the same output from there. It takes the shape %s.", output, shapes)
    return output


def _export_weights(estimator: Estimator, output: Path) -> Path:
    with drafted(output, b"dtrain") as draft:
        write_safetensors(estimator, _metadata(estimator), draft)
    if estimator.data.normalize is not None:
        log.std.warning("normalize is not part of the weights: apply it yourself, by the mean and std in the metadata.")
    log.std.info("The weights are in %s.", output)
    return output


def _format_shape(batch: Tensor) -> str:
    dims = ", ".join(["batch", *map(str, batch.shape[1:])])
    return f"[{dims}]"


def _metadata(estimator: Estimator) -> str:
    """The data's description as JSON. The file is made to be shared, so this has no setting and no secret."""
    return json.dumps(_mask_secrets(estimator.data.about))


def _mask_secrets(value: Any) -> Any:
    """A JSON value with the secrets in its strings masked."""
    if isinstance(value, dict):
        return {key: _mask_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_mask_secrets, value))
    return log.masked(value) if isinstance(value, str) else value


def _example_from_data(estimator: Estimator) -> Any:
    """A batch of inputs as they are before scaling."""
    data = estimator.data
    name = data_outline.model_split_name(data)
    if data.about.shape and (data.about.kind or not name):
        inputs = torch.randn(max(CHECKED_SIZES), *data.about.shape)
    elif name:
        inputs, _ = unpack_batch(estimator, getattr(data, name).peek(), packs_targets(estimator, name))
    else:
        raise ConfigError(
            "Without a data set, export has no input to trace. Give it a batch of inputs, as in export(example=x), or"
            " give the estimator a method export."
        )
    return inputs if data.normalize is None else data.normalize.undo(inputs)


def _checked_example(example: Any) -> Any:
    example = nests.map_instances(np.ndarray, torch.tensor, example)
    if not all(isinstance(leaf, Tensor) and leaf.ndim and len(leaf) for leaf in nests.leaves(example)):
        raise ConfigError(
            "example must be a batch of what forward takes: tensors or arrays with a row for each sample."
        )
    return example


def _resize_batch(batch: Any, size: int) -> Any:
    """A batch of this size on the CPU, for which rows are dropped or repeated."""
    return nests.map_tensors(lambda t: t.cpu()[torch.arange(size) % len(t)].contiguous(), batch)


def _check_takes(model: nn.Module, example: Any) -> None:
    try:
        model(example)
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        shapes = ", ".join(map(_format_shape, nests.tensors(example)))
        raise ConfigError(
            f"The model does not take the input that export would trace it with, of shape {shapes}: {error!s:.500}"
            " Give export an example that it takes, with a first dimension for the batch."
        ) from error


def _trace(model: nn.Module, example: Any) -> torch.export.ExportedProgram:
    shapes = nests.map_tensors(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
    try:
        return torch.export.export(model, (example,), dynamic_shapes=(shapes,))
    except Exception as error:  # the tracer has no error class of its own
        raise Error(f"torch.export cannot trace the model with a free batch size: {error!s:.1500}") from error


def _write_program(model: nn.Module, example: Any, metadata: str, path: Path) -> Runner:
    """Write a torch.export program, and return a function that runs the file."""
    torch.export.save(_trace(model, example), path, extra_files={"dtrain.json": metadata})
    loaded = torch.export.load(path).module()
    return lambda batch: nests.tensors(loaded(batch))


def _write_onnx(model: nn.Module, example: Any, metadata: str, path: Path) -> Runner:
    """Write an ONNX model, and return a function that runs the file in onnxruntime."""
    packages = "onnx onnxscript onnxruntime"
    *_, onnxruntime = (require(name, "Export to ONNX", packages) for name in packages.split())
    has_one_output = len(nests.tensors(model(example))) == 1
    try:
        program = torch.onnx.export(
            _trace(model, example),
            dynamic_shapes=(nests.map_tensors(lambda _: {0: "batch"}, example),),
            output_names=["output"] if has_one_output else None,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise Error(f"ONNX cannot express the model: {error.__cause__ or error!s:.1500}\nTry a .pt2 file.") from error
    assert program is not None
    program.model.metadata_props["dtrain"] = metadata
    program.save(path)  # weights of over 2 GB go in a second file
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(batch: Any) -> list[Tensor]:
        inputs = zip(session.get_inputs(), nests.tensors(batch), strict=True)
        feed = {node.name: tensor.numpy() for node, tensor in inputs}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run


def _check_same_outputs(exported: list[Tensor], original: list[Tensor], size: int) -> None:
    """Raise Error if the exported model's outputs for a batch of `size` differ from the original's."""
    for actual, expected in zip(exported, original, strict=True):
        largest = expected.double().nan_to_num(0, 0, 0).abs().max().item()
        try:
            torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE * largest + 1e-6, check_dtype=False)
        except AssertionError as error:
            raise Error(
                f"The exported model differs from the model on a batch of {size}, so it was not kept. Look for"
                f" randomness or Python state in forward. {' '.join(str(error).split())}"
            ) from None


@contextmanager
def _on_cpu(estimator: Estimator, model: nn.Module) -> Iterator[nn.Module]:
    """Move the model to the CPU for a while, since a program traced on a GPU would load only where there is one."""
    device = estimator.device
    estimator.device = seeding.CPU
    try:
        yield model.cpu()
    finally:
        estimator.device = device
        model.to(device)


@contextmanager
def _exporter_warnings_ignored() -> Iterator[None]:
    """Silence the exporters' warnings of their own internals, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.filterwarnings("ignore", ".*The axis name: batch")
            warnings.filterwarnings("ignore", f"The tensor attributes? .*{private.RNN_WEIGHT_LIST}")
            yield
    finally:
        logger.setLevel(level)
