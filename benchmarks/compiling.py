"""The setting `compile`: python -m benchmarks.compiling [peers] [untuned] [start] --mnist DIR --cifar10 DIR

peers: compiled dtrain beside eager dtrain, the bare loop and Keras.
untuned: compiled beside eager dtrain, on five other models in two sizes.
start: the time to compile with empty caches and with full ones, and the steps after which it has paid.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from benchmarks import generated_works, turns, works

PEERS = {
    "mlp": ["keras-jax", "keras-jax-tuned"],
    "narrow": ["keras-jax-tuned"],
    "transformer": [],
    "lenet": ["keras"],
    "cifar10": [],
}
UNTUNED = [f"{name}{size}" for name in generated_works.UNTUNED for size in ("", "-large")]


def start(name: str, folders: dict[str, str], rounds: int) -> None:
    """Compiling takes as much as a first epoch takes longer than later ones, less the same for eager mode."""
    with ExitStack() as stack:
        caches = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, TMPDIR=caches, TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor"))
        names = "dtrain", "dtrain-compiled", "dtrain-compiled"
        field = [stack.enter_context(turns.started(contender, name, folders)) for contender in names]
        for contender in field:
            contender.wait_until_ready()
        for _ in range(rounds + 1):
            for contender in field:
                contender.take_turn()
    epochs = [statistics.median(contender.seconds[1:]) for contender in field]
    eager, cold, warm = (contender.seconds[0] - epoch for contender, epoch in zip(field, epochs, strict=True))
    work = works.load(name, folders)
    saved = (epochs[0] - statistics.mean(epochs[1:])) * work.batch / len(work.train[0])
    for label, seconds in (("cold", cold - eager), ("warm", warm - eager)):
        paid = f"has paid after {seconds / saved:,.0f} steps" if saved > 0 else "never pays"
        print(f"{name}, {label}: {seconds:.1f} s, which {paid}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="peers, untuned or start (default: all)")
    parser.add_argument("--works", nargs="+", help="only these, such as mlp or unet-large")
    parser.add_argument("--mnist", type=Path, default=Path.home() / ".cache/dtrain/mnist", help="its folder")
    parser.add_argument("--cifar10", type=Path, default=Path.home() / ".cache/dtrain/cifar10", help="its folder")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    parts = {"peers": list(PEERS), "untuned": UNTUNED, "start": ["mlp", "narrow", "transformer"]}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    folders = {"mnist": str(args.mnist.resolve()), "cifar10": str(args.cifar10.resolve())}
    for part in args.parts or parts:
        for name in (name for name in parts[part] if name in (args.works or parts[part])):
            if part == "start":
                start(name, folders, args.rounds)
            else:
                others = ["bare", *PEERS[name]] if part == "peers" else []
                turns.race(name, dict.fromkeys(["dtrain-compiled", "dtrain", *others], ()), folders, args.rounds)


if __name__ == "__main__":
    main()
