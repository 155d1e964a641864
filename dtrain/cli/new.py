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
    local_path(args.folder, "DIR")  # refuses a URL
    apps = _apps()
    name = args.name.removesuffix(".py")
    if name not in apps:
        hint = did_you_mean(name, apps) or f" There are: {', '.join(apps)}"
        raise ConfigError(f"There is no example {name}.{hint}")
    configs = _config_files(apps[name])
    _copy_example(apps[name], configs, args.folder)
    if missing := _missing_imports(apps[name]):
        print(f"\nIt needs: pip install {' '.join(missing)}")
    print(f"\nTo train: cd {shlex.quote(str(args.folder))} && python {name}.py -c configs/{configs[0].name}")


def _config_files(app: Path) -> list[Path]:
    """An example's ini files, followed by the files that it or they mention, such as a table to train on."""
    bundled = _bundled_files("configs")
    ini_files = [path for path in bundled if path.suffix == ".ini" and path.stem.startswith(app.stem)]
    text = "".join(path.read_text(encoding="utf-8") for path in (app, *ini_files))
    return ini_files + [path for path in bundled if f"configs/{path.name}" in text and path not in ini_files]


def _copy_example(app: Path, configs: list[Path], folder: Path) -> None:
    """Copy the files into `folder`. If one of them exists there, nothing is copied."""
    sources = {folder / app.name: app} | {folder / "configs" / path.name: path for path in configs}
    for target in sources:
        if target.exists():
            raise ConfigError(f"{target} exists already. Choose another folder.")
    try:
        (folder / "configs").mkdir(parents=True, exist_ok=True)
        for target, source in sources.items():
            shutil.copyfile(source, target)
            print(f"Wrote {target}")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from None


def _missing_imports(app: Path) -> list[str]:
    imported = re.findall(r"^(?:import|from) (\w+)", app.read_text(encoding="utf-8"), re.MULTILINE)
    return [module for module in dict.fromkeys(imported) if not find_spec(module)]


def _apps() -> dict[str, Path]:
    return {path.stem: path for path in _bundled_files("apps") if path.suffix == ".py"}


def _bundled_files(folder: str) -> list[Path]:
    """The files of the examples' `folder`, which a wheel has inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return sorted((package / folder).glob("*.*")) or sorted((package.parent / folder).glob("*.*"))
