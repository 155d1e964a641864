"""The setting `compile`: what it gains on models that it was not tuned for, and what it costs at the start."""

import os
import statistics
import tempfile
from contextlib import ExitStack
from unittest import mock

from benchmarks import generated_works, turns, works


def untuned(folders: dict[str, str], rounds: int) -> None:
    for name in generated_works.UNTUNED:
        for work in (name, f"{name}-large"):
            turns.race(work, dict.fromkeys(turns.OURS, ()), folders, rounds)


def start(folders: dict[str, str], rounds: int) -> None:
    """The time to compile with empty caches and with full ones, and the steps after which it has paid."""
    for name in ("mlp", "narrow", "transformer"):
        _start(name, folders, rounds)


def _start(name: str, folders: dict[str, str], rounds: int) -> None:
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
