"""Time and peak memory of `predict` on a table, and on ten times its rows: python -m benchmarks.predict [--rows N]

Each size runs in a fresh process, after a small prediction that loads the libraries.
"""

import argparse
import resource
import runpy
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import dtrain as dt

ROOT = Path(__file__).parents[1]
PENGUINS = ROOT / "configs/penguins.csv"


def trainer(folder: Path) -> dt.Trainer:
    app = runpy.run_path(str(ROOT / "apps/tabular.py"))["TabularEstimator"]
    return dt.Trainer(app, ROOT / "configs/tabular.ini", table=PENGUINS, model_dir=folder, debug={"level": "ERROR"})


def train(folder: Path) -> None:
    trainer(folder).train()


def measure(folder: Path, rows: int) -> tuple[float, float, float]:
    """Seconds by the clock and of the CPU, and the process's peak memory in MB."""
    header, *lines = PENGUINS.read_text().splitlines(keepends=True)
    source, output, run = folder.with_name("in.csv"), folder.with_name("out.csv"), trainer(folder)
    with source.open("w") as file:
        file.write(header)
        file.writelines(islice(cycle(lines), rows))
    run.predict(PENGUINS, output)
    start, cpu_start = time.perf_counter(), time.process_time()
    run.predict(source, output)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, time.process_time() - cpu_start, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        folder = Path(scratch, "run")
        pool.submit(train, folder).result()
        for count in (rows, 10 * rows):
            seconds, cpu, peak = pool.submit(measure, folder, count).result()
            print(f"{count:>12,} rows  {seconds:7.2f} s  ({cpu:.2f} s of CPU)  peak {peak:,.0f} MB")


if __name__ == "__main__":
    main()
