"""`dtrain fetch`: copy a run, or a part of one, from object storage to plain files."""

import argparse
import shutil
from pathlib import Path

from dtrain.config.paths import local_path, run_path, url_of
from dtrain.errors import ConfigError, Error
from dtrain.remote.working_copy import WorkingCopy, fetch, stored_files
from dtrain.storage import remote_runs
from dtrain.utils.files import atomic_write, explain_write_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="of a run, or of a file in it, as in s3://bucket/run/model_best.pt")
    parser.add_argument("target", nargs="?", metavar="TARGET", help="a new file or folder (the URL's last name)")


def run(args: argparse.Namespace) -> None:
    source = run_path(args.url)
    target = local_path(args.target or source.name, "TARGET").expanduser()
    if not url_of(source):
        raise ConfigError(f"{args.url} is not a URL. Give one such as s3://bucket/run.")
    if target.exists():
        raise ConfigError(f"{target} exists. Choose another name, or delete it.")
    folder = next((folder for folder in (source, *source.parents) if remote_runs.refresh(folder)), None)
    fetch(source)
    if not (folder and source.exists()):
        raise ConfigError(f"There is no {args.url}. `dtrain runs` lists the runs under a URL.")
    if not all(file.exists() for file in stored_files(source)):
        raise Error(f"Files of {args.url} were deleted while they were fetched. If the run is live, try again.")
    with explain_write_errors(target.parent), atomic_write(target) as draft:
        _copy(WorkingCopy(folder), source, draft)
    print(f"Wrote {target}")


def _copy(copy: WorkingCopy, source: Path, target: Path) -> None:
    """Copy a file or a folder out of a working copy, without what belongs to this host alone."""
    if source.is_file():
        shutil.copy2(source, target)
        return
    for name, _ in copy.scan():
        if (file := copy.folder / name).is_relative_to(source):
            (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, target / file.relative_to(source), follow_symlinks=False)
