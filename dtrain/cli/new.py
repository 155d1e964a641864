"""`dtrain new`: copy an example out as the start of a project."""

import argparse
import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

from dtrain.config.paths import local_path
from dtrain.errors import ConfigError, did_you_mean


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=f"the example: {', '.join(_apps())}")
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to put it")


def run(args: argparse.Namespace) -> None:
    local_path(args.folder, "DIR")
    apps, name = _apps(), args.name.removesuffix(".py")
    if name not in apps:
        raise ConfigError(f"There is no example {name}.{did_you_mean(name, apps) or ' There are: ' + ', '.join(apps)}")
    configs = [path for path in _bundled("configs") if path.suffix == ".ini" and path.stem.startswith(name)]
    # With the files that those mention, such as a table to train on.
    text = "".join(path.read_text(encoding="utf-8") for path in (apps[name], *configs))
    configs += [path for path in _bundled("configs") if f"configs/{path.name}" in text and path not in configs]
    copies = {args.folder / apps[name].name: apps[name]} | {
        args.folder / "configs" / path.name: path for path in configs
    }
    for target in copies:
        if target.exists():
            raise ConfigError(f"{target} exists already. Choose another folder.")
    try:
        (args.folder / "configs").mkdir(parents=True, exist_ok=True)
        for target, source in copies.items():
            shutil.copyfile(source, target)
            print(f"Wrote {target}")
    except OSError as error:
        raise ConfigError(f"Cannot write to {args.folder}: {error.strerror}.") from None
    imported = re.findall(r"^(?:import|from) (\w+)", apps[name].read_text(encoding="utf-8"), re.MULTILINE)
    if missing := [module for module in dict.fromkeys(imported) if not find_spec(module)]:
        print(f"\nIt needs: pip install {' '.join(missing)}")
    print(f"\nTo train: cd {shlex.quote(str(args.folder))} && python {name}.py -c configs/{configs[0].name}")


def _apps() -> dict[str, Path]:
    return {path.stem: path for path in _bundled("apps") if path.suffix == ".py"}


def _bundled(folder: str) -> list[Path]:
    """A wheel has the examples inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return sorted((package / folder).glob("*.*")) or sorted((package.parent / folder).glob("*.*"))
