import asyncio
import copy
import pickle
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dtrain as dt

pytestmark = pytest.mark.quick

keys = st.sampled_from("abcd")
nests = st.dictionaries(keys, st.recursive(st.integers(), lambda inner: st.dictionaries(keys, inner), max_leaves=6))


def test_plus_fills_gaps_and_times_overrides_at_any_depth():
    a, b = dt.Opt(x=1, model={"depth": 8}), dt.Opt(x=2, y=3, model={"depth": 20, "width": 4})
    assert a + b == {"x": 1, "y": 3, "model": {"depth": 8, "width": 4}}
    assert a * b == b
    assert (a + b).model.width == 4
    assert a.missing is None


@given(nests, nests)
def test_merging_changes_and_shares_neither_side(a, b):
    left, right = dt.Opt(a), dt.Opt(b)
    merged = left * right
    assert merged == right + left
    assert merged.keys() == a.keys() | b.keys()
    assert merged * right == merged
    for value in merged.values():
        if isinstance(value, dt.Opt):
            value.mark = True
    assert (left, right) == (a, b)


@given(nests)
def test_it_survives_copying_pickling_and_text(values):
    opt = dt.Opt.from_dict(values)
    for twin in (copy.copy(opt), copy.deepcopy(opt), pickle.loads(pickle.dumps(opt)), dt.Opt.loads(opt.dumps())):
        assert type(twin) is dt.Opt
        assert twin == opt
    assert type(opt.to_dict()) is dict
    assert opt.to_dict() == values


def test_the_inner_context_wins_and_an_exception_restores_the_outer():
    with dt.ctx(a=1, model={"depth": 8}):
        with pytest.raises(ZeroDivisionError), dt.ctx(a=2, model={"width": 4}):
            assert dt.get_ctx() == {"a": 2, "model": {"depth": 8, "width": 4}}
            raise ZeroDivisionError
        dt.get_ctx().a = 5
        assert dt.get_ctx() == {"a": 1, "model": {"depth": 8}}
    assert dt.get_ctx() == {}


def test_threads_and_tasks_each_have_their_own_context():
    seen, together = {}, threading.Barrier(2)

    def in_thread(number):
        with dt.ctx(number=number):
            together.wait()
            seen[number] = dt.get_ctx().number
            together.wait()

    async def in_task(number):
        with dt.ctx(number=number):
            await asyncio.sleep(0)
            return dt.get_ctx().number

    async def both():
        return await asyncio.gather(in_task(1), in_task(2))

    threads = [threading.Thread(target=in_thread, args=(number,)) for number in (1, 2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert seen == {1: 1, 2: 2}
    assert asyncio.run(both()) == [1, 2]


def test_with_ctx_fills_only_what_the_caller_left_out():
    @dt.with_ctx
    def build(depth, width=1, *, bias=True):
        return depth, width, bias

    with dt.ctx(depth=8, width=2, bias=False, other=0):
        assert build() == (8, 2, False)
        assert build(20, bias=None) == (20, 2, None)
    assert build(3) == (3, 1, True)
