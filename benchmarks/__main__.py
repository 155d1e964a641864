"""Runs every benchmark, or those named: python -m benchmarks [NAME ...] --mnist DIR --cifar10 DIR"""

import argparse
import platform
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from benchmarks import costs, own_works, recipe, turns

NAMES = f"""{" ".join(own_works.BENCHMARKS)} lenet mlp cifar10 transformer resnet18 regression ranks mnist-recipe
cifar10-recipe start saving memory commands data datalink predict studies"""

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {NAMES}")
parser.add_argument("--mnist", type=Path, default=Path.home() / ".cache/dtrain/mnist", help="its folder")
parser.add_argument("--cifar10", type=Path, default=Path.home() / ".cache/dtrain/cifar10", help="its folder")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--size", type=float, default=1, help="multiplies the samples in the works on users' own data")
parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="such as dtrain, bare or lightning-tuned")
args = parser.parse_args()
if unknown := set(args.names) - set(NAMES.split()):
    parser.error(f"no such benchmark: {', '.join(unknown)}")

print(f"{platform.machine()}, {psutil.cpu_count(False)} cores, {torch.backends.cpu.get_cpu_capability()}", end=", ")
print(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'no GPU'}; torch {torch.__version__}")
folders = {"mnist": str(args.mnist.resolve()), "cifar10": str(args.cifar10.resolve())}
for name in args.names or NAMES.split():
    print(f"\n## {name}", flush=True)
    if name in ("data", "datalink", "predict"):
        more = ["--data_dir", folders["cifar10"]] * (name == "data")
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *more], check=True)
    elif name == "studies":
        subprocess.run([sys.executable, "-m", "benchmarks.studies", "--mnist", folders["mnist"]], check=True)
    elif name.endswith("-recipe"):
        getattr(recipe, name.removesuffix("-recipe"))(folders, args.rounds)
    elif name in own_works.BENCHMARKS:
        turns.own_data(name, folders, args.rounds, args.size, args.only)
    elif name == "ranks":
        turns.ranks(folders, args.rounds)
    elif name in ("start", "saving", "memory", "commands"):
        getattr(costs, name)(folders, args.rounds)
    else:
        turns.epochs(name, folders, args.rounds, args.only)
