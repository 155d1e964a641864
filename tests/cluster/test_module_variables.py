"""What a script has set in its own modules reaches the ranks of nproc."""

import importlib
import sys
from pathlib import Path

import pytest

from dtrain.cluster.nproc import module_variables

pytestmark = pytest.mark.quick

MODULE = """
import dataclasses, threading
SCALE, options, lock, kept, cycle = 1, {"depth": [2]}, threading.Lock(), [1], []
cycle.append(cycle)
@dataclasses.dataclass
class Sizes:
    width: int = 3
class Config:
    rate = 0.1
sizes = Sizes()
"""


def test_a_new_import_gets_the_plain_data_and_keeps_the_rest(monkeypatch):
    Path("own_config.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    first = importlib.import_module("own_config")
    first.SCALE, first.Config.rate, first.sizes.width, first.added = 2, 0.5, 4, "new"
    first.options["depth"].append(5)
    collected = module_variables.collect()["own_config"]

    del sys.modules["own_config"]
    second = importlib.import_module("own_config")
    lock, kept = second.lock, second.kept
    module_variables.assign({"own_config": collected})
    del sys.modules["own_config"]
    assert (second.SCALE, second.Config.rate, second.sizes, second.added) == (2, 0.5, second.Sizes(4), "new")
    assert second.options == {"depth": [2, 5]}
    assert second.lock is lock and second.kept is kept
