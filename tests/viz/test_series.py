import numpy as np
import pytest

from dtrain.viz.runs.series import SMOOTHING_SPANS, Series, downsample, mean_and_band, slice_steps, smooth

pytestmark = pytest.mark.quick


@pytest.fixture
def noisy():
    values = np.random.default_rng(0).uniform(1, 2, 100_000)
    values[[12_345, 50_000, 77_777]] = 99, np.nan, -5
    return np.array([np.arange(1.0, len(values) + 1), values])


def test_an_outline_is_small_and_keeps_ends_spikes_and_gaps(noisy):
    steps, values = downsample(noisy, 100)
    assert len(steps) <= 205 and (np.diff(steps) > 0).all()
    assert {1, 12_346, 50_001, 77_778, 100_000} <= set(steps)
    np.testing.assert_array_equal(values, noisy[1, steps.astype(int) - 1])


def test_a_narrow_window_has_every_point_and_reaches_its_edges(noisy):
    np.testing.assert_array_equal(downsample(slice_steps(noisy, 10.5, 19.5), 100), noisy[:, 9:20])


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


def test_the_mean_and_the_band_are_those_of_the_lines_that_reach_each_step():
    mean, band = mean_and_band([np.array([[1.0, 2, 3], [1, 1, 5]]), np.array([[1.0, 2], [3, 7]])])
    assert mean.tolist() == [[1, 2, 3], [2, 4, 5]]
    assert band.tolist() == [[1, 2, 3, 3, 2, 1], [3, 7, 5, 5, 1, 1]]


def test_the_average_is_back_at_once_after_a_spike_and_follows_a_lasting_jump():
    values = np.concatenate([np.ones(100), [1e20], np.ones(99), np.tile([900.0, 1100.0], 150)])
    smoothed = smooth(np.array([np.arange(500.0), values]), 512, 0.6)[1]
    assert smoothed[99:102].tolist() == [1, 1e20, 1] and smoothed[-2:] == pytest.approx(1000, abs=20)
