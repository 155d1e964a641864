"""The benchmarks that tell something on a GPU, with no network: python -m benchmarks.gpu

Without --mnist or --cifar10, the bundled digits are repeated to that set's size and shape. The times are then the
set's, and the scores are not.
"""

import argparse
import struct
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks import recipe, turns
from dtrain.data.sets import cifar, mnist

RACES = {
    "mlp": ["dtrain", "dtrain-compiled", "bare", "plain", "lightning"],
    "lenet": ["dtrain", "dtrain-compiled", "bare", "plain", "lightning"],
    "resnet18": ["dtrain", "bare", "plain-metrics"],
    "transformer": ["dtrain", "bare", "plain-metrics"],
    "dataset-0": ["dtrain", "plain"],
    "dataset-2-random": ["dtrain", "plain"],
    "sequences": ["dtrain", "plain"],
    "masks": ["dtrain", "plain"],
}
NEEDS = {"lightning": "lightning", "resnet18": "timm"}


def write_digits(folder: Path) -> None:
    """The files of both sets."""
    with np.load(mnist.SAMPLE_FILE) as sample:
        arrays = [sample[name] for name in mnist.FILES]
    for name, array, count in zip(mnist.FILES, arrays, (60_000, 60_000, 10_000, 10_000), strict=True):
        whole = np.resize(array, (count, *array.shape[1:])).astype(np.uint8)
        header = struct.pack(f">{1 + whole.ndim}I", 0x800 + whole.ndim, *whole.shape)
        (folder / name).write_bytes(header + whole.tobytes())
    for name in cifar.FILES:
        images, labels = arrays[2:] if name.startswith("test") else arrays[:2]
        pixels = np.tile(np.pad(images, [(0, 0), (2, 2), (2, 2)]).reshape(len(images), -1), 3)
        np.resize(np.column_stack([labels, pixels]).astype(np.uint8), (10_000, cifar.RECORD_BYTES)).tofile(
            folder / name
        )


def installed(name: str) -> bool:
    found = name not in NEEDS or find_spec(NEEDS[name]) is not None
    if not found:
        print(f"{name} is left out, since {NEEDS[name]} is not installed.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {' '.join(RACES)} cifar10-recipe")
    parser.add_argument("--mnist", type=Path, help="its folder")
    parser.add_argument("--cifar10", type=Path, help="its folder")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.names) - {*RACES, "cifar10-recipe"}:
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        write_digits(Path(scratch))
        given = {"mnist": args.mnist, "cifar10": args.cifar10}
        folders = {name: str(folder.resolve()) if folder else scratch for name, folder in given.items()}
        for name, folder in given.items():
            print(f"{name}: {folder or 'not given, so repeated digits stand in, and the scores mean nothing'}")
        for name in filter(installed, args.names or [*RACES, "cifar10-recipe"]):
            print(flush=True)
            if name in RACES:
                turns.race(name, dict.fromkeys(filter(installed, RACES[name]), ()), folders, args.rounds)
            else:
                recipe.cifar10(folders, 1)


if __name__ == "__main__":
    main()
