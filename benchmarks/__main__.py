"""Runs every benchmark, or those named: python -m benchmarks [NAME ...] --mnist DIR --cifar10 DIR"""

import argparse
import platform
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from benchmarks import compiling, costs, own_works, recipe, turns

FUNCTIONS = {
    "compile-untuned": compiling.untuned,
    "compile-start": compiling.start,
    "two-ranks": turns.ranks,
    "start": costs.start,
    "saving": costs.saving,
    "mnist-recipe": recipe.mnist,
    "cifar10-recipe": recipe.cifar10,
}
# Each of these is also a program, with options of its own: python -m benchmarks.NAME
PROGRAMS = """claims lightning_modules hugging_face lora studies evolution state storage remote dashboard predict
sharding ranks faults"""
NAMES = [*turns.FIELDS, *own_works.BENCHMARKS, *FUNCTIONS, *PROGRAMS.split()]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {' '.join(NAMES)}")
parser.add_argument("--mnist", type=Path, default=Path.home() / ".cache/dtrain/mnist", help="its folder")
parser.add_argument("--cifar10", type=Path, default=Path.home() / ".cache/dtrain/cifar10", help="its folder")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--size", type=float, default=1, help="multiplies the samples in the works on users' own data")
parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="such as dtrain, bare or lightning-tuned")
args = parser.parse_args()
if unknown := set(args.names) - set(NAMES):
    parser.error(f"no such benchmark: {', '.join(unknown)}")

print(f"{platform.machine()}, {psutil.cpu_count(False)} cores, {torch.backends.cpu.get_cpu_capability()}", end=", ")
print(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'no GPU'}; torch {torch.__version__}")
folders = {"mnist": str(args.mnist.resolve()), "cifar10": str(args.cifar10.resolve())}
for name in args.names or NAMES:
    print(f"\n## {name}", flush=True)
    if name in turns.FIELDS:
        turns.race(name, dict.fromkeys(args.only or turns.FIELDS[name], ()), folders, args.rounds)
    elif name in own_works.BENCHMARKS:
        turns.own_data(name, folders, args.rounds, args.size, args.only)
    elif name in FUNCTIONS:
        FUNCTIONS[name](folders, args.rounds)
    else:
        data = ["--mnist", folders["mnist"]] if name in ("lightning_modules", "studies") else []
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *data], check=True)
