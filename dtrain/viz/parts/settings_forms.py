"""The forms that change settings: those of a live run, and those of a fork. Their text is in assets/try.html."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.link.messages import MAX_FORKS, Command, ForkOrder
from dtrain.summaries.restart import how_to_fork
from dtrain.summaries.summary import DeclaredSetting, RunSummary
from dtrain.viz import templates
from dtrain.viz.commands import CommandStatus
from dtrain.viz.runs.sources import RunSource
from dtrain.viz.runs.timeline import Timeline

_FIRST_IN_A_FORK = ("batch_size", "optim", "lr_curve")  # with the rate, the live settings and the app's own


class Field(NamedTuple):
    """One setting in a form. `value` is the one that the run has now."""

    name: str
    label: str
    value: str
    help: str = ""
    range: str = ""
    choices: tuple[str, ...] = ()
    weights: tuple[tuple[str, str], ...] = ()  # for a Mix: each source and its weight


def values_in_force(summary: RunSummary, step: int) -> dict[str, Any]:
    """The value of each setting at `step`, after the commands that hold there."""
    changed = {ack.get("key"): ack.get("val") for ack in summary.changes if ack["s"] <= step}
    return {name: changed.get(name, value) for name, value in summary.start.settings.items()}


def render_live_settings(run: RunSource, step: int) -> str:
    """Render a form for each setting that a live run can be given, the app's own first."""
    declared = run.summary.start.declared
    values = values_in_force(run.summary, step)
    fields = [_field(name, about, values) for name, about in declared.items() if about.live]
    if (own_weights := run.summary.start.mix) and "mix" in declared and not declared["mix"].app:
        weights = values.get("mix") or own_weights
        fields = [
            _with_weights(field, list(own_weights), weights) if field.name == "mix" else field for field in fields
        ]
    fields.sort(key=lambda field: not (field.weights or declared[field.name].app))
    return templates.render("try.live_settings", run, fields) if fields else ""


def render_fork_form(
    run: RunSource, timeline: Timeline, at: str, given: Mapping[str, str], status: CommandStatus | None
) -> str:
    """Render the dialog that tries a change from `at`, with the settings that the user has `given` so far."""
    summary = run.summary
    start = summary.start
    values = values_in_force(summary, timeline.step) | {"fork_lr": timeline.lr}
    declared = {name: about for name, about in start.declared.items() if about.fork}
    given = {name: text.strip() for name, text in given.items() if name in declared and text.strip()}
    main, others = _fork_fields(declared, values)

    why_by_hand = start.no_forks if run.takes_commands else f"the run is {run.state}"
    places = {checkpoint.place: checkpoint for checkpoint in summary.checkpoints}
    if at == "now" and why_by_hand:
        at = next((place for place, checkpoint in places.items() if checkpoint.branch is None), "")
    by_hand = None
    if why_by_hand and at:
        with suppress(ConfigError):  # anybody can edit the page's address
            order = ForkOrder.model_validate(Command.read({"a": "fork", "val": {"at": at, "settings": given}}).val)
            by_hand = how_to_fork(start, run.folder, order)
    sharing = _describe_sharing(run, given)
    return templates.render(
        "try.dialog", run, at, places, main, others, why_by_hand, by_hand, sharing, MAX_FORKS, status
    )


def _fork_fields(declared: Mapping[str, DeclaredSetting], values: Mapping[str, Any]) -> tuple[list[Field], list[Field]]:
    """The fields that a fork's form shows at once, and those that it folds away."""
    names = [name for name in declared if name == "fork_lr"]
    names += [name for name, about in declared.items() if about.app]
    names += [name for name, about in declared.items() if about.live or name in _FIRST_IN_A_FORK]
    fields = {name: _field(name, about, values) for name, about in declared.items()}
    main = [fields.pop(name) for name in dict.fromkeys(names)]
    return main, list(fields.values())


def _field(name: str, about: DeclaredSetting, values: Mapping[str, Any]) -> Field:
    label = "lr" if name == "fork_lr" and "lr" not in values else name
    return Field(name, label, display.setting(values.get(name)), about.help, about.range, about.choices)


def _with_weights(field: Field, sources: list[str], weights: Any) -> Field:
    by_source = weights if isinstance(weights, dict) else dict(zip(sources, weights, strict=False))
    return field._replace(
        help="How often each source is drawn, relative to the others.",
        range="at least 0",
        weights=tuple((source, display.setting_in_full(by_source.get(source, 0))) for source in sources),
    )


def _describe_sharing(run: RunSource, given: Mapping[str, str]) -> str:
    """Say which device a fork that the run starts will train on."""
    start = run.summary.start
    ranks = f" with {start.workers} ranks" if (start.workers or 1) > 1 else ""
    if chosen := ", ".join(f"{name} = {given[name]}" for name in ("device", "gpu0") if name in given):
        return f"The fork trains{ranks} on the same machine, with {chosen}."
    if start.device == "cpu":
        return f"The fork trains{ranks} on the same CPU, so both will be slower."
    device = f"GPUs, from {start.device} on" if ranks else f"GPU, {start.device}"
    return f"The fork trains{ranks} on the same {device}. Both will be slower, and must fit in memory together."
