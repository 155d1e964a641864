import subprocess
from pathlib import Path

import pytest
from support.commands import launcher

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "size", "seed", "moves"), [("", 1, 0, 60), ("", 1, 1, 60), ("torchrun", 2, 2, 40)])
def test_a_random_walk_loses_neither_the_best_weights_nor_those_before_a_change(name, size, seed, moves):
    command = [*launcher(name, size), Path(__file__).with_name("walk.py"), str(seed), str(moves)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-2500:]
    assert "At most" in done.stdout
