"""The model, with its input scaling, as a file that runs without dtrain: ONNX, or a torch.export program."""

import inspect
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtrain import log
from dtrain.errors import ConfigError, Error
from dtrain.estimator import Estimator
from dtrain.extras import require
from dtrain.tools.answers import packs_targets, unpacked
from dtrain.tools.output import drafted, drafted_anew
from dtrain.utils import nests, private, seeding

TRACED_SIZE = 2  # torch takes a size of 1 for a constant
CHECKED_SIZES = (1, 5)
TOLERANCE = 1e-3  # of an output's largest value

# The suffixes that promise a format: its name, and how a file of it begins.
_FORMATS = {
    ".onnx": ("ONNX", rb"\x08.[\x12\x1a\x22\x28\x32\x3a\x42]"),  # ir_version, and another field of a ModelProto
    ".pt2": ("a torch.export program", rb"PK\x03\x04(?!.{26}[^/]*/data\.pkl)"),  # a zip file, but not torch.save's
    ".safetensors": ("safetensors", rb".{4}\0{4}\{"),
}

Runner = Callable[[Any], list[Tensor]]


class _Served(nn.Module):
    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self.held = nn.ModuleList(estimator.modules().values())  # so that their weights count as this module's
        self.normalize, self.run = estimator.data.normalize, estimator.forward

    def forward(self, input: Any) -> Any:
        return self.run(input if self.normalize is None else self.normalize(input))


def has_own_export(kind: type[Estimator]) -> bool:
    """Only a method `export(self, output)` is meant. An app may use the name for anything else."""
    method = getattr(kind, "export", None)
    return inspect.isfunction(method) and list(inspect.signature(method).parameters)[1:2] == ["output"]


def export_by_own_method(estimator: Any, output: Path) -> Path:
    """What the method writes appears whole or not at all."""
    with drafted_anew(output := output.expanduser()) as draft:
        type(estimator).export(estimator, draft)
        if not draft.exists():
            raise ConfigError(
                f"{type(estimator).__name__}.export wrote no file or folder at the path that it was given."
            )
        if output.suffix.lower() in _FORMATS:
            format, signature = _FORMATS[output.suffix.lower()]
            if not _begins_with(draft, signature):
                raise ConfigError(
                    f"output = {output}: what {type(estimator).__name__}.export writes is not {format}, so it was not"
                    " kept. Choose a name that fits what it writes."
                )
    log.std.info("The model is in %s.", output)
    return output


def _begins_with(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(signature, file.read(1024), re.DOTALL))


def export(estimator: Estimator, output: Path) -> Path:
    """The suffix chooses the format. The file appears once it has given the model's output at other batch sizes."""
    output = output.expanduser()
    write = {".onnx": _write_onnx, ".pt2": _write_program}.get(output.suffix)
    if write is None:
        raise ConfigError(f"output = {output}: end the name in .onnx for ONNX, or in .pt2 for torch.export.")
    with drafted(output, b"dtrain") as draft:
        batches = _examples(estimator, (TRACED_SIZE, *CHECKED_SIZES))
        with _on_cpu(estimator, _Served(estimator).eval()) as model, torch.compiler.set_stance("force_eager"), _quiet():
            run = write(model, batches[0], _about(estimator), draft)
            for size, batch in zip(CHECKED_SIZES, batches[1:], strict=True):
                _compare(run(batch), nests.tensors(model(batch)), size)
    if any(split.pipeline.transform for split in estimator.data.splits() if not split.training):
        log.std.warning("valid_transform is not part of the file: apply it to the inputs yourself.")
    shapes = ", ".join(f"[{', '.join(['batch', *map(str, t.shape[1:])])}]" for t in nests.tensors(batches[0]))
    log.std.info("The model is in %s, and gives the same output from there. It takes the shape %s.", output, shapes)
    return output


def _about(estimator: Estimator) -> str:
    """What the file says of its data, as JSON. It is made to be shared, so it has no setting and no secret."""
    return json.dumps(_masked(estimator.data.about))


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_masked, value))
    return log.masked(value) if isinstance(value, str) else value


def _examples(estimator: Estimator, sizes: Sequence[int]) -> list[Any]:
    """For each size, a batch of inputs as they are before scaling, on the CPU."""
    data, normalize = estimator.data, estimator.data.normalize
    if split := next(data.splits(), None):
        inputs = unpacked(estimator, split.peek(), packs_targets(estimator, "train"))[0]
        batches = [_resized(inputs, size) for size in sizes]
    elif data.about.shape:
        batches = [torch.randn(size, *data.about.shape) for size in sizes]
    else:
        raise ConfigError("export needs the shape of one input. Add it to the data's `about`, as in shape=[3, 32, 32].")
    return batches if normalize is None else [normalize.undo(batch) for batch in batches]


def _resized(batch: Any, size: int) -> Any:
    return nests.map_tensors(lambda t: t.cpu()[torch.arange(size) % len(t)].contiguous(), batch)


def _trace(model: nn.Module, example: Any) -> torch.export.ExportedProgram:
    shapes = nests.map_tensors(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
    try:
        return torch.export.export(model, (example,), dynamic_shapes=(shapes,))
    except Exception as error:  # the tracer has no error class of its own
        raise Error(f"torch.export cannot trace the model with a free batch size: {error!s:.1500}") from error


def _write_program(model: nn.Module, example: Any, about: str, path: Path) -> Runner:
    torch.export.save(_trace(model, example), path, extra_files={"dtrain.json": about})
    loaded = torch.export.load(path).module()
    return lambda batch: nests.tensors(loaded(batch))


def _write_onnx(model: nn.Module, example: Any, about: str, path: Path) -> Runner:
    packages = "onnx onnxscript onnxruntime"
    *_, runtime = (require(name, "Export to ONNX", packages) for name in packages.split())
    single = len(nests.tensors(model(example))) == 1
    try:
        program = torch.onnx.export(
            _trace(model, example),
            dynamic_shapes=(nests.map_tensors(lambda _: {0: "batch"}, example),),
            output_names=["output"] if single else None,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise Error(f"ONNX cannot express the model: {error.__cause__ or error!s:.1500}\nTry a .pt2 file.") from error
    assert program is not None
    program.model.metadata_props["dtrain"] = about
    program.save(path)  # weights of over 2 GB go in a second file
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(batch: Any) -> list[Tensor]:
        feed = {slot.name: t.numpy() for slot, t in zip(session.get_inputs(), nests.tensors(batch), strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run


def _compare(found: list[Tensor], expected: list[Tensor], size: int) -> None:
    for theirs, own in zip(found, expected, strict=True):
        largest = own.double().nan_to_num(0, 0, 0).abs().max().item()
        try:
            torch.testing.assert_close(theirs, own, rtol=0, atol=TOLERANCE * largest + 1e-6, check_dtype=False)
        except AssertionError as error:
            raise Error(
                f"The exported model differs from the model on a batch of {size}, so it was not kept. Look for"
                f" randomness or Python state in forward. {' '.join(str(error).split())}"
            ) from None


@contextmanager
def _on_cpu(estimator: Estimator, model: nn.Module) -> Iterator[nn.Module]:
    """A program traced on a GPU would load only where there is one."""
    device, estimator.device = estimator.device, seeding.CPU
    try:
        yield model.cpu()
    finally:
        estimator.device = device
        model.to(device)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals, which a user can do nothing about."""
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
