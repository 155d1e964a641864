"""Writes the pages that are made from the code: python docs/generate.py"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import dtrain as dt
from dtrain.cli.flags import format_value
from dtrain.config.schema import Schema

NOTICE = "<!-- Written by `python docs/generate.py` from the code. Edit that, not this page. -->"

# The reference's sections, each with its attributes of `dt`.
NAMES = {
    "Training": "fit train main Trainer Result from_lightning to_lightning from_transformers",
    "What to train": (
        "Estimator ClassEstimator Step optim.build optim.per_epoch optim.per_step optim.OWN_RATES load_what_fits"
    ),
    "Data": "data.Data data.Batches data.Zip data.Mix data.Normalize",
    "Built-in data sets": "data.Mnist data.Cifar10 data.ImageNet data.Csv data.Text",
    "Augmentation": "data.Crop data.Flip data.Cutout data.Mixup data.Augment data.Draws",
    "Hooks": "Hook Plateau Monitor",
    "Settings": "Settings setting Names ctx get_ctx with_ctx Opt",
    "Checkpoints and exports": "find_checkpoint read_weights atomic_output",
    "Studies": "sweep Study",
    "Several workers": "rank size is_chief gather",
    "Logs and errors": "log region Error ConfigError Diverged did_you_mean require",
}
# The public names that have to be imported from their modules.
IMPORTED_NAMES = "link.client.Client link.journal.read viz.launch.Dashboard"
# The classes that users get and never make, so only their fields and properties are listed.
REPORTS = """tools.check.Check tools.check.Finding tools.summary.Summary tools.summary.Layer
reporting.profiling.Profile tools.find_lr.RangeTest tools.tune.Tuning tools.inference.Predictions"""
# The members that are public only to dtrain's other parts.
INTERNAL_MEMBERS = {
    "dt.Step": "counted",
    "dt.data.Data": (
        "splits prediction_pipeline prediction_split connect limit use_cache speed_advice tuning_candidates"
        " set_channels_last"
        " set_accumulate set_cut close"
    ),
}
# Texts in place of docstrings, which a type alias cannot have.
TEXTS = {
    "dt.optim.OWN_RATES": "From `build_curve`: your code sets the groups' rates itself, and steering multiplies them.",
    "dt.data.Augment": "The type of an augmentation step: a function of `(batch, draws)` that returns the batch.",
    "dt.Names": (
        "The type of a setting that is a list of names, as in `layers: dt.Names = dt.setting([])`.\n\n"
        "It also takes them as one text, with commas or spaces between them: `--layers q_proj,v_proj`."
    ),
}

_PROPERTY = property | cached_property


def settings_page() -> str:
    """The text of settings.md: a table of the settings for each topic."""
    lines = [
        f"# Settings\n\n{NOTICE}\n",
        "Each setting is a keyword argument (`max_ep=5`), a flag (`--max_ep 5`) and a key of an",
        "[ini file](configuration.md) (`max_ep = 5`). A *live* one can be [set](steering.md) in mid-run, and a *fixed*",
        "one cannot change even on resume. `debug.level` is `level` in the section `[debug]`.",
    ]
    for topic, members in Schema(dt.Settings).by_topic().items():
        lines.append(f"\n## {topic}\n\n| Setting | Default | Meaning |\n|---|---|---|")
        for name, declared in members.items():
            default = "" if declared.default in (None, "", []) else f"`{format_value(declared.default)}`"
            meaning = declared.help
            if declared.choices:
                meaning += f" One of {', '.join(f'`{choice}`' for choice in declared.choices)}."
            if declared.live:
                meaning += " *Live.*"
            if declared.fixed:
                meaning += " *Fixed.*"
            lines.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def reference_page() -> str:
    """The text of reference.md. Raises ValueError for a public name that has no section or no docstring."""
    public = {*dt.__all__, *(f"data.{name}" for name in dt.data.__all__)} - {"data", "optim"}
    if missing := public - set(" ".join(NAMES.values()).split()):
        raise ValueError(f"Give {', '.join(sorted(missing))} a section in NAMES.")
    blocks = [
        f"# Reference\n\n{NOTICE}",
        "Every public name, after `import dtrain as dt`. [The settings](settings.md) have a page of their own.",
        "\n".join(
            f"- {section}: " + ", ".join(f"[{name}](#dt{name.replace('.', '').lower()})" for name in names.split())
            for section, names in NAMES.items()
        ),
    ]
    for section, names in NAMES.items():
        blocks += [f"## {section}", *(entry(f"dt.{name}", _resolve(name)) for name in names.split())]
    blocks += [
        "## Watching a run from Python",
        *(entry(f"dtrain.{name}", _resolve(name)) for name in IMPORTED_NAMES.split()),
    ]
    blocks += ["## Reports", *(entry(kind.__name__, kind, report=True) for kind in map(_resolve, REPORTS.split()))]
    return "\n\n".join(blocks) + "\n"


def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"dtrain.{name}")


def entry(name: str, thing: Any, report: bool = False) -> str:
    """A name's heading, signature and docstring, and those of its members."""
    blocks = [f"### {name}"]
    called = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if inspect.isfunction(called) and not report and thing not in (dt.Result, dt.Study):
        blocks.append(f"`{name}{_signature(called)}`")
    blocks.append(_description(name, thing))
    if inspect.isclass(thing) and thing is not dt.Settings:
        blocks.append("\n".join([*_field_lines(thing), *_member_lines(name, thing, report)]))
    return "\n\n".join(filter(None, blocks))


def _field_lines(kind: type) -> Iterator[str]:
    """A list item for each field that is annotated in a class's body, with the comment on its line."""
    for name, annotation, comment in re.findall(
        r"^    ([a-z]\w*): (.+?)(?: = .+?)?(?:  # (.+))?$", inspect.getsource(kind), re.MULTILINE
    ):
        if name in inspect.get_annotations(kind):
            item = f"- **`{name}`** (`{annotation}`)"
            yield f"{item}: {comment}" if comment else item


def _member_lines(owner: str, kind: type, only_properties: bool) -> Iterator[str]:
    """A list item for each public method and property of a class."""
    for name, member in vars(kind).items():
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        is_public = not name.startswith("_") and name not in INTERNAL_MEMBERS.get(owner, "").split()
        if is_public and (isinstance(member, _PROPERTY) or (is_method and not only_properties)):
            thing = getattr(kind, name)
            text = _description(f"{owner}.{name}", thing).replace("\n\n", "\n").replace("\n", "\n  ")
            yield f"- **`{name}{_signature(thing) if is_method else ''}`**: {text}"


def _signature(thing: Any) -> str:
    """A function's parameters, without `self` and without annotations."""
    parameters = [parameter for parameter in inspect.signature(thing).parameters.values() if parameter.name != "self"]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def _description(name: str, thing: Any) -> str:
    """An object's own docstring as Markdown, with a section `Args:` as a list."""
    if name in TEXTS:
        return TEXTS[name]
    # A dataclass without a docstring has its signature there.
    if not thing.__doc__ or thing.__doc__.startswith(f"{name.rpartition('.')[2]}("):
        raise ValueError(f"{name} is public, and has no docstring.")
    text, _, arguments = inspect.cleandoc(thing.__doc__).partition("Args:\n")
    items = re.sub(r"^    ([*\w]+):", r"- `\1`:", arguments, flags=re.MULTILINE)
    return text + re.sub(r"^ {8}", "  ", items, flags=re.MULTILINE)  # the continuation lines of the items


PAGES = {"settings.md": settings_page, "reference.md": reference_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page())
