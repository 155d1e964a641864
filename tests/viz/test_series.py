import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain.viz.chart import log_ticks
from dtrain.viz.series import SMOOTHING_SPANS, Series, between, outline, smooth


@pytest.fixture
def noisy():
    values = np.random.default_rng(0).uniform(1, 2, 100_000)
    values[[12_345, 50_000, 77_777]] = 99, np.nan, -5
    return np.array([np.arange(1.0, len(values) + 1), values])


def test_an_outline_is_small_and_keeps_ends_spikes_and_gaps(noisy):
    steps, values = outline(noisy, 100)
    assert len(steps) <= 205 and (np.diff(steps) > 0).all()
    assert {1, 12_346, 50_001, 77_778, 100_000} <= set(steps)
    np.testing.assert_array_equal(values, noisy[1, steps.astype(int) - 1])


def test_a_narrow_window_has_every_point_and_reaches_its_edges(noisy):
    np.testing.assert_array_equal(outline(between(noisy, 10.5, 19.5), 100), noisy[:, 9:20])


def test_smoothing_is_an_unbiased_moving_average_that_steps_over_gaps():
    points = np.array([[0, 1, 2, SMOOTHING_SPANS], [6, np.inf, 1, 7]])
    # The 6 has faded to a quarter when the 1 comes, and everything has when the 7 does.
    np.testing.assert_allclose(smooth(points, 1000, 0.5), [points[0], [6, np.nan, 2, 7]])


def test_thinning_keeps_spikes(noisy):
    series = Series()
    series.extend(*noisy)
    for _ in range(3):
        series.thin()
    assert len(series) < 10_000 and {12_346, 50_001, 77_778} <= set(series.points[0])


def test_a_rewind_sets_the_rest_apart_from_the_point_where_it_left():
    series = Series()
    series.extend([1, 2, 3, 4], [10, 20, 30, 40])
    series.rewind(2)
    series.extend([3], [33])
    assert series.points.tolist() == [[1, 2, 3], [10, 20, 33]]
    assert [branch.tolist() for branch in series.abandoned] == [[[2, 3, 4], [20, 30, 40]]]


@given(st.floats(-200, 200), st.floats(0.7, 40))
def test_a_log_axis_has_a_few_ticks_and_no_long_gap(first, decades):
    ticks = np.log10(log_ticks(10**first, 10 ** (first + decades)))
    assert 2 <= len(ticks) <= 7
    assert np.diff([first, *ticks, first + decades]).max() <= decades / 2
