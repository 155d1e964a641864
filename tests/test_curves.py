import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain import curves

pytestmark = pytest.mark.quick


def curve(segments, initial=1.0, per_epoch=2, total=8):
    return curves.Segments(curves.parse(segments), initial, curves.Extent(per_epoch, total))


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        ([], [1] * 9),
        ([["*", 0.5, 1, 2]], [1, 1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.25]),
        ([["/", 2, "3 steps", -1]], [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25]),
        ([["+", 1, 1, 1], ["-", 0.5, 0.5, 2], ["=", 7, 1, 1]], [1, 1, 2, 1.5, 1, 1, 7, 7, 7]),
        ([["warmup", "50%"], ["linear", 0, "rest"]], [0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25, 0]),
        ([["hold", "rest"], ["linear", "0.5x", "25%"]], [1, 1, 1, 1, 1, 1, 1, 0.75, 0.5]),
        ([["cos", 0, "3 steps"]], [1, 0.75, 0.25, 0, 0, 0, 0, 0, 0]),
        ([["exp", 16, 2], ["poly", 0, 2, 2]], [1, 2, 4, 8, 16, 9, 4, 1, 0]),
        ([["*", 0.5, "rest", 4]], [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, 0.0625]),
    ],
)
def test_whole_sequences(segments, expected):
    assert [curve(segments)(step) for step in range(9)] == pytest.approx(expected)


def test_the_classic_stairs_drop_at_epochs_80_120_and_160():
    stairs = curve([["*", 0.1, 80, 1], ["*", 0.1, 40, 2]], 0.1, per_epoch=391, total=391 * 200)
    for epoch, before, after in [(80, 0.1, 0.01), (120, 0.01, 0.001), (160, 0.001, 0.0001), (200, 0.0001, 0.0001)]:
        assert (stairs(391 * epoch - 1), stairs(391 * epoch)) == pytest.approx((before, after))


def test_fractions_of_an_epoch_do_not_drift():
    stairs = curve([["+", 1, 0.1, -1]], 0, per_epoch=30)
    assert [stairs(step) for step in range(3000)] == [step // 3 for step in range(3000)]


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        ([["*", 0.5, 1, 3]], [8, 4, 4, 2, 2, 2]),
        ([["linear", 0, "rest"]], [8, 6.4, 4.8, 3.2, 1.6, 0]),
        ([["warmup", 3], ["linear", "0.5x", 1]], [8, 8, 8, 8, 6, 4]),
    ],
    ids=["factors multiply it", "ramps head for their targets", "a warm-up ends"],
)
def test_a_curve_carries_on_from_a_set_value(segments, expected):
    steered = curve(segments).through(3, 8)
    assert [steered(step) for step in range(3, 9)] == pytest.approx(expected)


@pytest.mark.parametrize("target", ["0.1x", 0.1])
@pytest.mark.parametrize("first", [1e-4, 0, 50], ids=["low", "zero", "ruinous"])
@pytest.mark.parametrize("second", [0.5, 0.01])
def test_a_decay_never_climbs_after_a_set_rate(target, first, second):
    planned = curve([["warmup", "10 steps"], ["cos", target, "rest"]], total=100)
    once = planned.through(5, first)
    for steered, start in ((once, 5), (once.through(30, second), 30)):
        rates = [steered(step) for step in range(start, 101)]
        assert rates == sorted(rates, reverse=True)
    assert 0 < rates[-1] <= min(0.1, second / 2)


lengths = st.sampled_from([0.3, 1, 2.5, "3 steps", "15%"])
segments = st.lists(
    st.tuples(st.sampled_from(["linear", "cos", "exp"]), st.floats(0.01, 2) | st.just("0.1x"), lengths)
    | st.tuples(st.sampled_from("*/+="), st.floats(0.1, 2), lengths, st.integers(1, 3))
    | st.tuples(st.sampled_from(["hold", "warmup"]), lengths),
    max_size=5,
)


@given(segments, st.integers(0, 60), st.floats(0.001, 5))
def test_steering_gives_the_value_now_and_leaves_the_original_alone(segments, step, value):
    original = curve(segments, per_epoch=7, total=50)
    before = [original(s) for s in range(70)]
    steered = original.through(step, value)
    assert steered(step) == pytest.approx(value)
    assert all(0 <= steered(s) < math.inf for s in range(step, 70))
    assert [original(s) for s in range(70)] == before


junk = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4) | lengths | st.just("rest")


operators = st.sampled_from([*"*/+-=", "poly", "exp", "hold"])


@pytest.mark.medium
@given(st.lists(st.builds(lambda op, rest: [op, *rest], operators, st.lists(junk, max_size=3)), max_size=2))
def test_anything_is_a_curve_or_refused(segments):
    try:
        parsed = curve(segments)
    except ValueError as error:
        assert "segment" in str(error)
    else:
        assert not any(math.isnan(parsed(step)) for step in range(12))


@pytest.mark.parametrize(
    "bad",
    [["cos", 0, 1], [["cos", 0]], [["exp", 0, 1]], [["/", 0, 1, 1]], [["hold", -1]], [["hold", "5s"]],
     [["*", 0.1, 1, 0]], [["*", 0.1, 1, -1], ["hold", 1]], [["hold", "rest"], ["cos", 0, "rest"]],
     [["hold", 1]] * 1001],
)  # fmt: skip
def test_bad_arguments_never_become_a_constant(bad):
    with pytest.raises(ValueError, match="segment"):
        curves.parse(bad)
