"""Every setting, declared once. Flags, help, validation and the reference table are made from this.

To add a setting, add a field to `Settings` among those of its topic. The run then reads it as `ctx.<name>`. List it in
the groups above the class where they apply, and run `python docs/generate.py`.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat

from dtrain import curves
from dtrain.link.messages import Command

_MAX_NPROC = 256
MAX_PASSES = 65536
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def setting(default: Any, help: str = "", *, live: bool = False, fixed: str = "", **limits: Any) -> Any:
    """Declare a setting in a `Settings` class, with its `default` and the `help` that --help shows.

    `limits` are pydantic's, such as `ge`, `gt`, `le` and `lt`.

    A `live` setting may change while the run goes on. A `fixed` one may not even change when the run is resumed,
    for the reason given.
    """
    return Field(default, description=help, json_schema_extra={"live": live, "fixed": fixed}, **limits)


def parse_schedule(schedule: list[Any]) -> list[tuple[curves.Length, Command]]:
    """Parse the setting `schedule` into pairs of a time and a command. Raises ValueError."""
    entries = []
    for entry in schedule:
        if not isinstance(entry, list | tuple) or len(entry) < 2:
            raise ValueError('each entry is a time and a command, as in [[2, "lr", 0.01], ["90%", "scale", 0.1]]')
        when = curves.Length.parse(entry[0])
        command = Command.from_words(entry[1:])
        if when.unit == "rest" or not (command.is_change or command.a in ("save", "validate", "stop")):
            raise ValueError(f"{entry} cannot be scheduled; use lr, scale, reset, set, save, validate or stop")
        entries.append((when, command))
    return entries


def _validated_by(parse: Callable[[Any], Any], empty: Any) -> BeforeValidator:
    """A validator that keeps the value as it was given, provided that `parse` accepts it. None becomes `empty`."""

    def validate(value: Any) -> Any:
        if value is None:
            value = empty
        parse(value)
        return value

    return BeforeValidator(validate)


def _check_optional_length(value: Any) -> None:
    if value:
        curves.Length.parse(value)


def _check_fork_point(value: Any) -> None:
    if value is not None and not re.fullmatch(r"best|latest|\d+([a-z]|@\d+)", str(value)):
        curves.Length.parse(value)


def _parse_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", value):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    if span := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d|)", value.lower()):
        return float(span[1]) * _SECONDS_PER_UNIT[span[2]]
    raise ValueError("give seconds, or a time such as 90m, 2h or 1:30:00")


def _parse_device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|(?!auto:|cpu:)[a-z][a-z_]*(:\d+)?", value.lower()):
        raise ValueError("choose auto, cpu, or an accelerator such as cuda, cuda:N, mps or xpu")
    return value.lower()


def _parse_nproc(value: Any) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    if str(value).isdecimal() and 1 <= int(value) <= _MAX_NPROC:
        return int(value)
    raise ValueError(f"give a number of ranks from 1 to {_MAX_NPROC}, or auto for one for each GPU")


def _parse_passes(value: int | str) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    if str(value).isdecimal() and 1 <= int(value) <= MAX_PASSES:
        return int(value)
    raise ValueError(f"give auto, or a number of passes from 1 to {MAX_PASSES}")


def initial_passes(accumulate: int | str) -> int:
    """The number of passes that the setting `accumulate` asks for, until memory runs out."""
    return 1 if accumulate == "auto" else int(accumulate)


def _parse_limit(value: int | str | None) -> int | str | None:
    """Normalize a number of samples, or a percentage such as "10%"."""
    if value is None:
        return None
    percentage = re.fullmatch(r"(\d*\.?\d+) ?%", value) if isinstance(value, str) else None
    if percentage and 0 < float(percentage[1]) <= 100:
        return f"{float(percentage[1]):g}%"
    if str(value).isdecimal() and int(value) > 0:
        return int(value)
    raise ValueError('give a number of samples, or a share such as "10%"')


def _split_names(value: Any) -> Any:
    """Split text such as "a, b c" into names. Any other value is left for pydantic to judge."""
    return re.findall(r"[^\s,]+", value) if isinstance(value, str) else value


CurveSetting = Annotated[list[Any], _validated_by(curves.parse, [])]
LimitSetting = Annotated[int | str | None, AfterValidator(_parse_limit)]
Epochs = Annotated[float, Field(gt=0), AfterValidator(lambda n: int(n) if n.is_integer() else n)] | None
Names = Annotated[list[str], BeforeValidator(lambda value: _split_names(value or []))]
LoggerName = Literal["csv", "tensorboard", "wandb", "mlflow"]
Channel = Literal["std", "net", "data", "model", "train", "valid"]

# The length of a run.
LENGTH_SETTINGS = ("max_ep", "max_steps")
# The curves are laid out from these. Like the live settings, they are steered by recorded changes.
CURVE_SETTINGS = ("lr_initial", "lr_minimal", "lr_curve", "momentum_curve", *LENGTH_SETTINGS)
# These say where and how a run is carried out and watched, and not what it is.
OPERATIONAL_SETTINGS = (
    "name", "tag", "work_dir", "data_dir", "num_workers", "cache", "valid_size", "time_limit", "save_interval",
    "save_minutes", "keep", "device", "gpu0", "threads", "cluster_timeout", "host", "port", "dashboard", "tensorboard",
    "loggers", "monitor", "monitor_steps", "debug.level", "debug.channel", "shard", "shard_blocks",
    "checkpoint_activations", "nproc",
)  # fmt: skip
# These say how a fork leaves its parent, and so are not handed on to its own forks.
FORK_SETTINGS = ("fork_from", "fork_at", "fork_lr")
# Cross-validation. An app that declares one of these, in any way, divides its data itself.
FOLD_SETTINGS = ("folds", "fold")
# An app may have had a setting or a section of one of these names before dtrain did, and then keeps it.
SHADOWABLE_SETTINGS = (
    "on_spike", "allow_coupling", "cache", "limit_train", "limit_valid", "loggers", "shard", "shard_blocks",
    "checkpoint_activations", "mix", "nproc",
    *FORK_SETTINGS, *FOLD_SETTINGS,
)  # fmt: skip
# The headings of --help and of the manual's table, each under the name of the setting that it begins with.
TOPICS = {
    "name": "The run",
    "max_ep": "How long to train",
    "batch_size": "Data",
    "lr_initial": "Learning rate",
    "optim": "Optimizer",
    "label_smoothing": "Loss, metrics and validation",
    "average": "Averaged weights",
    "save_interval": "Checkpoints",
    "init_from": "Fine-tuning and forks",
    "schedule": "Steering",
    "device": "Device and speed",
    "accumulate": "Memory",
    "nproc": "Several workers",
    "dashboard": "Watching and logging",
}

# Reasons, shared by several settings, that a resumed run cannot change them.
_FIXED_BY_PARAM_GROUPS = "the optimizer's saved state depends on it"
_FIXED_BY_SAMPLE_ORDER = "the order of the samples and the length of an epoch depend on it"


class Debug(BaseModel):
    """The section [debug]: what is logged."""

    level: Literal["TRACE", "DEBUG", "INFO", "WARNING", "ERROR"] = setting("INFO", "The least level that is logged.")
    channel: Annotated[list[Channel] | None, BeforeValidator(_split_names)] = setting(
        None, "The channels that are logged (default: all). Warnings come from every channel."
    )


class Settings(BaseModel):
    """dtrain's settings, as a pydantic model.

    Subclass it as an estimator's `Settings` to add settings of your own, or to give these other defaults.
    """

    model_config = ConfigDict(protected_namespaces=(), arbitrary_types_allowed=True, defer_build=True)

    name: str = setting("", "The run's name (default: from the estimator's).")
    tag: str = setting("", "A label, added to the name of a new run folder.")
    work_dir: Path = setting(Path("runs"), "Where new run folders are made.")
    model_dir: Path | None = setting(None, "The run folder. The run in it is started or resumed.")
    random_seed: int = setting(
        0, "Seeds weights, order, augmentation and dropout.", ge=0, lt=2**32, fixed=_FIXED_BY_SAMPLE_ORDER
    )

    max_ep: Epochs = setting(10, "Epochs to train, such as 3 or 0.5. The default gives way to max_steps.", live=True)
    max_steps: int | None = setting(None, "Steps to train.", ge=1, live=True)
    patience: int | None = setting(None, "Finish after this many validations without a new best.", ge=1)
    time_limit: Annotated[float | None, BeforeValidator(_parse_seconds)] = setting(
        None, "Save and stop after this long, counted per start: seconds, 90m, 2h or 1:30:00.", gt=0
    )

    batch_size: int = setting(
        64,
        "Samples in one optimizer step, over all workers.",
        ge=1,
        fixed=f"{_FIXED_BY_SAMPLE_ORDER} (accumulate saves memory, and keeps them)",
    )
    valid_size: int | None = setting(None, "Samples in one evaluation pass (default: as in training).", ge=1)
    dataset: str | None = setting(None, "Which data set the app loads.", fixed=_FIXED_BY_SAMPLE_ORDER)
    data_dir: Path | None = setting(None, "Where data sets are found or put (default: ~/.cache/dtrain).")
    num_workers: int = setting(0, "Loader processes per rank, for data that is not held as tensors.", ge=0, le=256)
    cache: bool = setting(False, "Read, decode and put each sample through its fixed transforms only once.")
    limit_train: LimitSetting = setting(
        None,
        'Train on a fixed, seeded part of the data: a count, or "10%". With no data set, the steps in an epoch.',
        fixed=_FIXED_BY_SAMPLE_ORDER,
    )
    limit_valid: LimitSetting = setting(
        None, 'Validate on a fixed, seeded part of each set: a count, or "10%".', fixed="its scores would not compare"
    )
    folds: int | None = setting(
        None,
        "Cross-validate: divide the training data into so many parts, and validate on one.",
        ge=2,
        fixed=_FIXED_BY_SAMPLE_ORDER,
    )
    fold: int | None = setting(
        None,
        "Which of the folds is validated on (default: 0, and in a study each).",
        ge=0,
        fixed=_FIXED_BY_SAMPLE_ORDER,
    )
    mix: dict[str, int | float] | list[float] | None = setting(
        None, "The weights of a dt.data.Mix, as in {web: 3, books: 1} (default: its own).", live=True
    )

    lr_initial: float = setting(0.001, "The learning rate that the curve starts from.", ge=0)
    lr_minimal: float = setting(0.0, "The floor of the learning rate.", ge=0)
    lr_curve: CurveSetting = setting(
        [], "Segments that the learning rate follows, as in [[warmup, 5%], [cos, 0, rest]]."
    )
    lr_groups: dict[str, NonNegativeFloat] | None = setting(
        None, "Multiples of the rate by name prefix, as in {layer1: 0.1, fc: 10}.", fixed=_FIXED_BY_PARAM_GROUPS
    )

    optim: str = setting("SGD", "A class of torch.optim, in any letter case.", fixed="the saved state is that one's")
    momentum: float = setting(0.9, "Momentum of SGD and RMSprop.", ge=0, lt=1, live=True)
    momentum_curve: CurveSetting = setting([], "Segments that the momentum, or beta1, follows.")
    nesterov: bool = setting(False, "Use Nesterov's form of SGD's momentum.")
    alpha: float | None = setting(None, "RMSprop's smoothing (default: the optimizer's).", ge=0, le=1)
    beta1: float = setting(0.9, "First beta of Adam and its kin.", ge=0, lt=1, live=True)
    beta2: float = setting(0.999, "Second beta of Adam and its kin.", ge=0, lt=1)
    opt_eps: float | None = setting(None, "The optimizer's epsilon (default: its own).", gt=0)
    weight_decay: float | None = setting(None, "Weight decay (default: the optimizer's).", ge=0, live=True)
    decay_norms: bool = setting(
        True, "Whether weight decay applies to norms and biases too.", fixed=_FIXED_BY_PARAM_GROUPS
    )
    clip_norm: float | None = setting(None, "The largest norm of all gradients together.", gt=0, live=True)

    label_smoothing: float = setting(0.0, "The share of a classifier's label that is spread over all.", ge=0, lt=1)
    ignore_label: int | None = setting(None, "A label that the loss and the metrics pass over.")
    metrics: Names = setting([], "More metrics: topK, cross_entropy, perplexity, f1, iou, confusion, mae, mse, rmse.")
    best_metric: str | None = setting(None, "The validation metric that picks the best (default: top1, or else loss).")
    best_mode: Literal["min", "max"] | None = setting(None, "Which way best_metric improves, if dtrain cannot tell.")
    validate_ep: int = setting(1, "Epochs between validations; 0 for only the last.", ge=0)
    validate_steps: int | None = setting(None, "Also validate every so many steps.", ge=1)

    average: Literal["none", "ema", "swa"] = setting(
        "none", "Validate and save an average of the weights.", fixed="the saved model is that average"
    )
    average_decay: float = setting(0.999, "EMA's decay per step.", ge=0, lt=1)
    average_start: Annotated[str | None, _validated_by(_check_optional_length, None)] = setting(
        None, 'When averaging begins: epochs, "500 steps" or "75%" (default: 0 for ema, 75% for swa).'
    )

    save_interval: int = setting(1, "Epochs between checkpoints; 0 for none.", ge=0)
    save_minutes: float | None = setting(10.0, "The most minutes between checkpoints.", gt=0)
    keep: int = setting(3, "How many of the latest checkpoints are kept.", ge=1)

    init_from: Path | None = setting(
        None, "A run, checkpoint or weights file that the model starts from.", fixed="the run has weights of its own"
    )
    freeze: Names = setting([], "Name prefixes of the parameters that are not trained.", fixed=_FIXED_BY_PARAM_GROUPS)
    fork_from: Path | None = setting(
        None, "A run whose whole state this one starts from, with any settings changed.", fixed="it has begun already"
    )
    fork_at: Annotated[str | None, _validated_by(_check_fork_point, None)] = setting(
        None, 'Where the fork begins: epochs, "500 steps", best or latest (the default).', fixed="it has begun already"
    )
    fork_lr: float | None = setting(
        None, "The rate where the fork begins. The curve carries on from there.", ge=0, fixed="it has begun already"
    )

    schedule: Annotated[list[Any], _validated_by(parse_schedule, [])] = setting(
        [], 'Commands given in advance, as in [[2, "lr", 0.01]].'
    )
    replay: Path | None = setting(
        None, "A run whose steering is applied at the same steps.", fixed="a replay begins at step 0"
    )
    on_nan: Literal["stop", "rollback"] = setting("stop", "What follows a non-finite loss.")
    on_spike: Literal["mark", "rollback"] = setting("mark", "What follows a loss spike. rollback also skips its batch.")

    device: Annotated[str, AfterValidator(_parse_device)] = setting(
        "auto", "auto, cpu, or torch's name for an accelerator, such as cuda, cuda:N, mps or xpu."
    )
    gpu0: int = setting(0, "The GPU of a host's first rank.", ge=0)
    threads: int | None = setting(None, "CPU threads per rank (default: a host's cores, shared out).", ge=1, le=1024)
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = setting(
        "fp32", "bf16 and fp16 train in mixed precision. tf32 is fp32 with a GPU's coarser, quicker matrix products."
    )
    compile: bool = setting(False, "Compile the step, its backward pass and the update as one graph.")
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = setting(
        "default", "With max-autotune, kernels are chosen by timing them. All but the last use CUDA graphs."
    )
    data_format: Literal["auto", "channels_last", "channels_first"] = setting(
        "auto", "The memory layout of image batches."
    )
    matmul: Literal["auto", "onednn", "torch"] = setting(
        "auto", "Whose kernels multiply large matrices on a CPU. auto is oneDNN's on AMD processors with AVX-512."
    )
    deterministic: bool = setting(False, "Use only deterministic kernels, which exact resume needs on CUDA.")

    accumulate: Annotated[int | str, AfterValidator(_parse_passes)] = setting(
        "auto",
        "Passes that each worker splits its share of a batch into. auto adds some if memory runs out.",
        live=True,
    )
    shard: bool = setting(False, "Divide the weights, gradients and optimizer state among the ranks.")
    checkpoint_activations: bool = setting(False, "Save memory by computing each block again in the backward pass.")
    shard_blocks: Names = setting(
        [],
        "What is sharded or computed again: classes or names, as in GPT2Block or layers.* (default: repeated layers).",
    )

    nproc: Annotated[int | str, BeforeValidator(_parse_nproc)] = setting(
        1, "Ranks to start on this host, or auto for one for each GPU. A launcher's number wins."
    )
    batch_scaling: Literal["none", "linear"] = setting(
        "none",
        "linear multiplies batch and rate by the number of workers, when the run is created.",
        fixed=_FIXED_BY_SAMPLE_ORDER,
    )
    scaled_for: int | None = setting(
        None,
        "The multiplier of batch_scaling (default: the workers at the first start).",
        ge=1,
        fixed=_FIXED_BY_SAMPLE_ORDER,
    )
    sync_bn: bool | None = setting(
        None, "Take BatchNorm's statistics over all workers (default: for passes of under 32)."
    )
    fp16_allreduce: bool = setting(False, "Exchange gradients as 16-bit floats.")
    allow_coupling: bool = setting(False, "Divide a batch over workers or passes although that changes its loss.")
    cluster_timeout: float = setting(600.0, "Seconds that a rank waits for the others before it fails.", ge=1)

    dashboard: bool = setting(False, "Start the dashboard and print its address.")
    host: str = setting("127.0.0.1", "The address that the datalink listens on.")
    port: int = setting(0, "The datalink's port; 0 for a free one.", ge=0, le=65535)
    loggers: Annotated[list[LoggerName], BeforeValidator(lambda value: _split_names(value or []))] = setting(
        [], "Where else the run's figures go: any of csv, tensorboard, wandb and mlflow."
    )
    tensorboard: bool = setting(False, "The same as tensorboard among the loggers.")
    monitor: str | None = setting(None, "Plot the weight and gradient norms of parameters that match this pattern.")
    monitor_steps: int = setting(50, "Steps between two points of monitor.", ge=1)
    debug: Debug = Debug()
