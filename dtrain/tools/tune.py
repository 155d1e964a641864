"""Timing the settings that only affect speed, one at a time, on this model and this machine."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtrain import log
from dtrain.config import ini
from dtrain.estimator import Estimator, all_layers
from dtrain.model import onednn_matmul
from dtrain.tools.output import drafted

SIGNATURE = rb"\A# The fastest settings on the machine"  # by which an earlier file is recognised
ROUNDS = 3  # of timing each choice, of which the median counts
MIN_GAIN = 1.05  # anything less is lost in the noise
_COMPILE_MODES = {"cuda": ("default", "max-autotune"), "cpu": ("default",)}

Choice = dict[str, Any]  # some settings, by name


def candidates(estimator: Estimator) -> Iterator[Choice]:
    """The changes worth timing. Compiling comes last, because each change after it would compile again."""
    ctx = estimator.ctx
    device = estimator.device.type
    threads = torch.get_num_threads()
    if any(isinstance(layer, nn.Conv2d) for layer in all_layers(estimator)):
        yield {"data_format": "channels_first" if estimator.data.placement.channels_last else "channels_last"}
    if onednn_matmul.is_applicable(ctx, estimator.device):
        yield {"matmul": "torch" if onednn_matmul.is_preferred(ctx.matmul) else "onednn"}
    if device == "cpu":
        yield from ({"threads": count} for count in sorted({1, threads // 2} - {0, threads}))
    yield from estimator.data.tuning_candidates()
    if ctx.precision == "fp32" and device == "cuda" and torch.cuda.is_tf32_supported():
        yield {"precision": "tf32"}
    if ctx.precision in ("fp32", "tf32"):
        yield {"precision": "bf16" if device != "cuda" or torch.cuda.is_bf16_supported(False) else "fp16"}
    if ctx.compile:
        yield {"compile": False}
    else:
        for mode in _COMPILE_MODES.get(device, ()):
            yield {"compile": True, "compile_mode": mode}


@dataclass(frozen=True)
class Tuning:
    """What `Trainer.tune` returns: the `settings` that made a step faster, and the ini `file` that holds them.

    `gain` is how many times as fast they are together.
    """

    settings: Choice
    gain: float
    file: Path

    def write(self) -> None:
        """Write the settings to `file`."""
        lines = [f"# The fastest settings on the machine that was timed: {self.gain:.2f} times as fast."]
        for line in ini.write({"args": self.settings}).splitlines():
            if line.startswith("precision"):
                line += "  # changes the numbers: check the accuracy"
            lines.append(line)
        with drafted(self.file, SIGNATURE) as draft:
            draft.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        if not self.settings:
            return f"Nothing was {MIN_GAIN - 1:.0%} faster than the settings as they are. {self.file} changes nothing."
        warning = " Lower precision changes the numbers: check the accuracy." if "precision" in self.settings else ""
        settings = _format_settings(self.settings)
        return f"{self.gain:.2f} times as fast with {settings}.{warning}\nAdd -c {self.file} to use them."


def tune(choices: list[Choice], time_step: Callable[[Choice], float], file: Path) -> Tuning:
    """Search greedily: each choice is timed together with the best so far, and joins it if that is faster.

    `time_step` returns the seconds that a step takes with some settings.
    """
    best: Choice = {}
    total_gain = 1.0
    for choice in choices:
        try:
            gain = statistics.median(time_step(best) / time_step(best | choice) for _ in range(ROUNDS))
        except Exception as error:  # a layout or a compiler that this model or machine cannot take
            first_line = str(error).strip().partition("\n")[0]
            log.std.info("%-42s cannot run: %s", _format_settings(choice), first_line[:100])
            continue
        is_faster = gain >= MIN_GAIN
        log.std.info("%-42s %.2f times as fast%s", _format_settings(choice), gain, ", kept" if is_faster else "")
        if is_faster:
            best = best | choice
            total_gain *= gain
    return Tuning(best, total_gain, file)


def _format_settings(choice: Choice) -> str:
    return ", ".join(f"{key} = {value}" for key, value in choice.items() if value != "default")
