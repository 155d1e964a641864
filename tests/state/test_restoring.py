"""Whatever changes in a graph of objects is restored to the bit, or named."""

import functools
import itertools
import pickle
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.object_graphs import THINGS, Box, Declaring, content

from dtrain.state import blocks
from dtrain.state.codec import records
from dtrain.state.codec.decoding import Decoder
from dtrain.state.codec.encoding import Encoder
from dtrain.state.kinds import has_state_dict
from dtrain.state.snapshot import Snapshot
from dtrain.state.walker import WalkRules

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")


def counter():
    calls = 0

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


FIRST_ONLY = {"closure": (counter, lambda it: it()), "state_dict": (Declaring, lambda it: it.history.append(1))}
RULES = WalkRules(uses_state_dict=has_state_dict)


def saved(snapshot, secrets=None):
    encoded = Encoder(snapshot, secrets or {}).encode(snapshot.changes())
    return encoded, encoded.blocks


def load(snapshot, encoded, stored, secrets=None):
    decoder = Decoder(snapshot, stored, secrets or {}, CPU)
    return snapshot.restore(decoder.decode(encoded.pages, {})) + decoder.missed


def resumed(make, change):
    """A changed root, and that of a new start which has loaded the change."""
    first, second = make(), make()
    snapshot = Snapshot({"self": first}, RULES)
    change(first)
    encoded, stored = saved(snapshot)
    assert not encoded.unsavable
    assert not load(Snapshot({"self": second}, RULES), encoded, stored)
    return first, second


@pytest.mark.parametrize("kind", THINGS | FIRST_ONLY)
def test_a_change_is_seen_undone_done_again_and_loaded_in_another_start(kind):
    make, change = (THINGS | FIRST_ONLY)[kind]
    box = Box(it=make())
    before, snapshot = content(box.it), Snapshot({"self": box}, RULES)
    assert not snapshot.graph.opaque and not snapshot.changes().places
    change(box.it)
    after, changes = content(box.it), snapshot.changes()
    assert after != before and changes.places
    assert not snapshot.restore() and content(box.it) == before
    assert not snapshot.restore(changes) and content(box.it) == after
    assert content(resumed(lambda: Box(it=make()), lambda box: change(box.it))[1].it) == after


@pytest.mark.parametrize("kind", THINGS)
def test_what_is_made_in_mid_run_is_made_again(kind):
    make, change = THINGS[kind]

    def add(box):
        change(made := make())
        box.it = made

    first, second = resumed(Box, add)
    assert type(second.it) is type(first.it) and content(second.it) == content(first.it)


def test_shared_parts_cycles_and_views_stay_so():
    def change(box):
        box.current, box.loop = box.rows[700]["tags"], ([],)
        box.loop[0].append((box.loop, box))
        box.column, box.new = box.table[:, 1], torch.arange(6.0)
        box.as_tensor, box.corner, box.as_array = torch.from_numpy(box.table), box.new.view(2, 3).T[1:], box.new.numpy()

    _, box = resumed(lambda: Box(rows=[{"tags": []} for _ in range(1000)], table=np.zeros((3, 3))), change)
    assert box.current is box.rows[700]["tags"] and box.loop[0][0][0] is box.loop and box.loop[0][0][1] is box
    box.table += 1
    box.new += 1
    assert (box.column.tolist(), box.as_tensor.sum()) == ([1, 1, 1], 9)
    assert (box.corner.tolist(), box.as_array[0]) == ([[2, 5], [3, 6]], 1)


def test_a_chain_deeper_than_python_recurses():
    def change(box):
        box.chain = functools.reduce(lambda rest, n: (n, rest), range(3000), None)

    link = resumed(Box, change)[1].chain
    for n in reversed(range(3000)):
        assert link[0] == n
        link = link[1]


def test_what_cannot_be_saved_is_named_and_the_rest_is_restored():
    first, second = Box(count=0), Box(count=0, helper="as built")
    snapshot = Snapshot({"self": first})
    first.count, first.helper, first.numbers = 1, Box(function=lambda: 0), {"all": (n for n in itertools.count())}
    encoded, stored = saved(snapshot)
    assert encoded.unsavable.keys() == {"self.helper", "self.numbers"}
    assert not load(Snapshot({"self": second}), encoded, stored)
    assert vars(second) == {"count": 1, "helper": "as built"}


def test_what_the_new_start_lacks_is_named():
    first = Box(inner=Box(count=0))
    snapshot = Snapshot({"self": first})
    first.inner.count = 1
    assert load(Snapshot({"self": Box()}), *saved(snapshot)) == ["self.inner"]


def test_what_has_not_changed_is_stored_once():
    rng = np.random.default_rng(0)
    box = Box(replay=deque(maxlen=20_000), bank=rng.random(1 << 21), losses=[], data=rng.random(1 << 21))
    snapshot = Snapshot({"self": box})
    encoder, stored, added = Encoder(snapshot, {}), set(), []
    for count in (20_000, 100, 100):
        box.replay.extend((rng.random(64), 1, rng.random()) for _ in range(count))
        box.losses += rng.random(5 * count).tolist()
        box.bank[:count] = rng.random(count)
        new = {name: block for name, block in encoder.encode(snapshot.changes()).blocks.items() if name not in stored}
        stored |= new.keys()
        added.append(sum(block.size for block in new.values()))
    assert 27e6 < added[0] < 31e6 and max(added[1:]) < 0.2 * added[0]


def test_a_large_first_content_goes_to_disk_and_one_beyond_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(blocks, "MEMORY_LIMIT", 0)
    monkeypatch.setattr(blocks, "DISK_LIMIT", 3 << 20)
    box = Box(small=np.arange(1 << 18), large=np.arange(1 << 19) + 1)
    snapshot = Snapshot({"self": box})
    box.small[5] = box.large[5] = -1
    assert snapshot.restore() == ["self.large"] and box.small[5] == 5


def test_a_secret_is_in_no_block_and_comes_back_from_the_new_start():
    first, second = Box(), Box()
    snapshot = Snapshot({"self": first})
    first.headers = {"Authorization": "Bearer CANARY01", "CANARY01": b"x CANARY01"}
    encoded, stored = saved(snapshot, {"token": "CANARY01"})
    assert not any(b"CANARY01" in block.read() for block in stored.values())
    load(Snapshot({"self": second}), encoded, stored, {"token": "RENEWED2"})
    assert second.headers == {"Authorization": "Bearer RENEWED2", "RENEWED2": b"x RENEWED2"}


@pytest.mark.parametrize("name", [("os", "mkdir"), ("torch.hub", "os.mkdir"), ("torch", "save")])
def test_loading_calls_nothing_that_a_checkpoint_names(name):
    page = [
        (0, "first", (("self",), None), [("attribute", ("keys", [], ["it", (1,)]))]),
        (1, "made", None, [("part", [(2,), (3,), None, (3,), (3,)])]),
        (2, "named", name, ()),
        (3, "object", (("builtins", "tuple"), None), [("item", ["made"] * (1 + (name[1] == "save")))]),
    ]
    encoded, box = SimpleNamespace(pages=["page"]), Box()
    assert load(Snapshot({"self": box}), encoded, {"page": blocks.Block("page", 0, pickle.dumps(page))}) == ["self.it"]
    assert not Path("made").exists()
    with pytest.raises(pickle.UnpicklingError):
        records.loads(pickle.dumps(print), {})
