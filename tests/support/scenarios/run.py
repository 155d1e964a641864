"""`run.py NAME...` makes each scenario, in a folder of its name.

What a function returns on each rank is written to NAME.RANK.json.
"""

import json
import sys
from pathlib import Path

import dtrain as dt
from support.scenarios import coupling, equality, exchange, failures, resuming, steering


def run(name):
    if name in equality.EQUAL:
        return equality.equal(name)
    (module,) = (module for module in (coupling, exchange, failures, resuming, steering) if hasattr(module, name))
    return getattr(module, name)()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with dt.ctx(model_dir=name):
            result = run(name)
        Path(f"{name}.{dt.rank()}.json").write_text(json.dumps(result))
