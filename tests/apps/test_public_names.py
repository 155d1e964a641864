"""The example apps need only dtrain's public names, and the names that were made public for them work."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dtrain as dt

ROOT = Path(dt.__file__).parents[1]
APPS = sorted(ROOT.glob("apps/*.py"))


def private_names(source):
    """The names of dtrain's that a program imports or reaches through `dt`, and that are not public."""
    used = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("dt", "dt.data"):
            used.add("dtrain" + ast.unparse(node).removeprefix("dt"))
    public = {f"dtrain.{name}" for name in dt.__all__} | {f"dtrain.data.{name}" for name in dt.data.__all__}
    return {name for name in used if name.startswith("dtrain.")} - public


@pytest.mark.parametrize("path", APPS, ids=lambda path: path.name)
def test_an_app_uses_only_public_names(path):
    assert not private_names(path.read_text())


@pytest.mark.parametrize(
    "source",
    ["import dtrain.errors", "from dtrain import storage", "from dtrain.extras import require", "dt.data.sets.mnist"],
)
def test_a_private_name_would_be_found(source):
    assert private_names(source)


@pytest.mark.parametrize(
    "name",
    [
        "config.settings:Names",
        "errors:did_you_mean",
        "extras:require",
        "storage.checkpoints:choose",
        "storage.checkpoints:read",
        "tools.output:drafted_anew",
    ],
)
def test_what_earlier_projects_import_is_still_there(name):
    assert pkgutil.resolve_name(f"dtrain.{name}")


def test_the_helpers_for_apps_load_without_torch():
    names = "dt.Names, dt.did_you_mean, dt.require, dt.find_checkpoint, dt.read_weights, dt.atomic_output"
    program = f"import sys, dtrain as dt; {names}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_the_weights_of_any_kept_checkpoint_can_be_read(tmp_path):
    x, y = torch.randn(32, 4), torch.randn(32, 1)
    # Training moves away from the validation targets, so the best checkpoint is not the last.
    result = dt.fit(nn.Linear(4, 1), (x, y + 9), (x, y - 9), loss=nn.MSELoss(), model_dir=tmp_path / "run", max_ep=3)
    best = dt.find_checkpoint(str(result.run_dir))
    latest = dt.find_checkpoint(result.run_dir, "latest")
    assert best == result.best_checkpoint != latest == dt.find_checkpoint(result.run_dir, result.step)
    assert dt.read_weights(best)["bias"].equal(result.best_model.bias.cpu())
    assert dt.read_weights(str(latest))["bias"].equal(result.model.bias.cpu())


def test_a_missing_checkpoint_is_a_mistake(tmp_path):
    with pytest.raises(dt.ConfigError, match="has no checkpoint"):
        dt.find_checkpoint(tmp_path)
    with pytest.raises(dt.ConfigError, match="Cannot load the checkpoint"):
        dt.read_weights(tmp_path / "step-00000001")


def test_an_atomic_output_is_whole_or_absent_and_replaces_nothing(tmp_path):
    output = tmp_path / "out.txt"
    with pytest.raises(KeyError), dt.atomic_output(output) as draft:
        draft.write_text("half")
        raise KeyError
    assert not output.exists()
    with dt.atomic_output(str(output)) as draft:
        draft.write_text("whole")
    with pytest.raises(dt.ConfigError, match="exists"), dt.atomic_output(output):
        pass
    assert output.read_text() == "whole"
