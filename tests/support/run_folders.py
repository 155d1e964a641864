"""Reading what a run has left in its folder, and comparing weights."""

import json
from pathlib import Path

import torch

from dtrain.link import journal
from dtrain.link.messages import Command
from dtrain.storage import offline


def weights(run, which="latest"):
    return torch.load(Path(getattr(run, "run_dir", run)) / f"model_{which}.pt", weights_only=True)["model_state_dict"]


def assert_same(a, b, tolerance=0.0):
    """Two runs, or state dicts, have the same weights: to the bit, unless a tolerance is given."""
    a, b = (x if isinstance(x, dict) else weights(x) for x in (a, b))
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=tolerance, check_stride=False, check_device=False)


def status(run):
    return json.loads((Path(getattr(run, "run_dir", run)) / "status.json").read_text())


def events(run, kind):
    return list(journal.read(Path(getattr(run, "run_dir", run)), kind))


def checkpoints(run):
    return sorted(int(p.name.split("-")[1]) for p in Path(getattr(run, "run_dir", run)).glob("checkpoints/step-*"))


def kept(run):
    """Why each checkpoint is kept, by its label."""
    return {row["label"]: row["why"] for row in offline.listing(Path(getattr(run, "run_dir", run)))[1]}


def answers(run):
    return [(str(Command.read(ack)), ack["s"], ack.get("why")) for ack in events(run, "ack")]
