"""`lightning_ranks.py` trains a module with automatic optimization, and one with manual optimization."""

import dtrain as dt
from support.lightning_modules import Manual, loader
from support.lightning_runs import make

CASES = {"mlp": lambda: make("mlp", shuffle=True), "manual": lambda: (Manual(), loader(), loader(21))}


def train(name, model_dir):
    return dt.fit(*CASES[name](), model_dir=model_dir, max_ep=3, device="cpu")


if __name__ == "__main__":
    for name in CASES:
        train(name, name)
