"""Writes the pages that are made from the code: python docs/generate.py"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import dtrain as dt
from dtrain.cli.flags import shown
from dtrain.config.schema import Schema

NOTICE = "<!-- Written by `python docs/generate.py` from the code. Edit that, not this page. -->"

# By section, as attributes of `dt`.
NAMES = {
    "Training": "fit train main Trainer Result",
    "What to train": "Estimator ClassEstimator Step optim.build optim.per_epoch load_what_fits",
    "Data": "data.Data data.Batches data.Normalize data.Mnist data.Cifar10 data.ImageNet data.Csv data.Text",
    "Augmentation": "data.Crop data.Flip data.Cutout data.Mixup data.Augment data.Draws",
    "Hooks": "Hook Plateau Monitor",
    "Settings": "Settings setting ctx get_ctx with_ctx Opt",
    "Studies": "sweep Study",
    "Several workers": "rank size is_chief gather",
    "Logs and errors": "log region Error ConfigError Diverged",
}
# These have to be imported from their modules.
IMPORTED = "link.client.Client link.journal.read viz.launch.Dashboard"
# Users get these, and never make them, so only their fields and properties are listed.
REPORTS = """tools.check.Check tools.check.Finding tools.summary.Summary tools.summary.Layer profiling.Profile
tools.find_lr.RangeTest tools.tune.Tuning tools.answers.Predictions"""
# These are public only to dtrain's other parts.
PLUMBING = {
    "dt.Step": "counted",
    "dt.data.Data": "splits in_order connect limit use_cache advice speed_choices lay_out set_accumulate close",
}
# In place of docstrings, which a type alias cannot have.
TEXTS = {
    "dt.data.Augment": "The type of an augmentation step: a function of `(batch, draws)` that returns the batch.",
}

_PROPERTY = property | cached_property


def settings_page() -> str:
    lines = [
        f"# Settings\n\n{NOTICE}\n",
        "Each setting is a keyword argument (`max_ep=5`), a flag (`--max_ep 5`) and a key of an",
        "[ini file](configuration.md) (`max_ep = 5`). A *live* one can be [set](steering.md) in mid-run, and a *fixed*",
        "one cannot change even on resume. `debug.level` is `level` in the section `[debug]`.",
    ]
    for topic, members in Schema(dt.Settings).by_topic().items():
        lines.append(f"\n## {topic}\n\n| Setting | Default | Meaning |\n|---|---|---|")
        for name, declared in members.items():
            default = "" if declared.default in (None, "", []) else f"`{shown(declared.default)}`"
            choices = f" One of {', '.join(f'`{choice}`' for choice in declared.choices)}." * bool(declared.choices)
            marks = " *Live.*" * declared.live + " *Fixed.*" * bool(declared.fixed)
            lines.append(f"| `{name}` | {default} | {declared.help}{choices}{marks} |")
    return "\n".join(lines) + "\n"


def reference_page() -> str:
    public = {*dt.__all__, *(f"data.{name}" for name in dt.data.__all__)} - {"data", "optim"}
    if missing := public - set(" ".join(NAMES.values()).split()):
        raise ValueError(f"Give {', '.join(sorted(missing))} a section in NAMES.")
    blocks = [
        f"# Reference\n\n{NOTICE}",
        "Every public name, after `import dtrain as dt`. [The settings](settings.md) have a page of their own.",
        "\n".join(
            f"- {section}: " + ", ".join(f"[{n}](#dt{n.replace('.', '').lower()})" for n in names.split())
            for section, names in NAMES.items()
        ),
    ]
    for section, names in NAMES.items():
        blocks += [f"## {section}", *(entry(f"dt.{name}", _find(name)) for name in names.split())]
    blocks += ["## Watching a run from Python", *(entry(f"dtrain.{name}", _find(name)) for name in IMPORTED.split())]
    blocks += ["## Reports", *(entry(kind.__name__, kind, report=True) for kind in map(_find, REPORTS.split()))]
    return "\n\n".join(blocks) + "\n"


def _find(name: str) -> Any:
    return pkgutil.resolve_name(f"dtrain.{name}")


def entry(name: str, thing: Any, report: bool = False) -> str:
    """A name's heading, signature and docstring, and those of its members."""
    blocks = [f"### {name}"]
    called = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if inspect.isfunction(called) and not report and thing not in (dt.Result, dt.Study):
        blocks.append(f"`{name}{_signature(called)}`")
    blocks.append(_text(name, thing))
    if inspect.isclass(thing) and thing is not dt.Settings:
        blocks.append("\n".join([*_fields(thing), *_members(name, thing, report)]))
    return "\n\n".join(filter(None, blocks))


def _fields(kind: type) -> Iterator[str]:
    """Those that are annotated in the class's body, each with the comment on its line."""
    for name, annotation, comment in re.findall(
        r"^    ([a-z]\w*): (.+?)(?: = .+?)?(?:  # (.+))?$", inspect.getsource(kind), re.MULTILINE
    ):
        if name in inspect.get_annotations(kind):
            yield f"- **`{name}`** (`{annotation}`)" + f": {comment}" * bool(comment)


def _members(owner: str, kind: type, only_properties: bool) -> Iterator[str]:
    for name, member in vars(kind).items():
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        is_public = not name.startswith("_") and name not in PLUMBING.get(owner, "").split()
        if is_public and (isinstance(member, _PROPERTY) or (is_method and not only_properties)):
            thing = getattr(kind, name)
            text = _text(f"{owner}.{name}", thing).replace("\n\n", "\n").replace("\n", "\n  ")
            yield f"- **`{name}{_signature(thing) if is_method else ''}`**: {text}"


def _signature(thing: Any) -> str:
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def _text(name: str, thing: Any) -> str:
    """Its own docstring, with a section `Args:` as a list. A dataclass without one has its signature there."""
    if name in TEXTS:
        return TEXTS[name]
    if not thing.__doc__ or thing.__doc__.startswith(f"{name.rpartition('.')[2]}("):
        raise ValueError(f"{name} is public, and has no docstring.")
    text, _, arguments = inspect.cleandoc(thing.__doc__).partition("Args:\n")
    return text + re.sub(r"^ {8}", "  ", re.sub(r"^    ([*\w]+):", r"- `\1`:", arguments, flags=re.M), flags=re.M)


PAGES = {"settings.md": settings_page, "reference.md": reference_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page())
