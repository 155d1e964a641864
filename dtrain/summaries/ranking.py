"""The one ranking of runs, which a study's table, its best.ini, `dtrain runs` and the dashboard share.

point    the runs that differ only in their seed or fold. Their mean is what is ranked
cohort   the points whose scores can be compared with each other
"""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from dtrain.config.settings import OPERATIONAL_SETTINGS
from dtrain.config.sources import DEFAULT
from dtrain.link import display
from dtrain.link.status import STATUS
from dtrain.summaries import study_index
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.summary import TRAIN_LOSS

AVERAGED_SETTINGS = ("random_seed", "fold")
HIDDEN_SETTINGS = ("model_dir", "work_dir", "port", "dashboard", "gpu0")  # they say nothing in a comparison
_MAY_DIFFER_IN_A_POINT = {*AVERAGED_SETTINGS, *OPERATIONAL_SETTINGS} - {"name", "tag", "data_dir"}
_STATES_BY_RANK = ("finished", "steered", "pruned", "stopped", "waiting", "running", "paused", "dead", "failed")
_LOSING_STATES = ("pruned", "failed")

R = TypeVar("R", bound=SummarizedRun)


class SortKey(NamedTuple):
    """Orders comparable points, the best first."""

    state_rank: int
    is_unvalidated: bool
    cost: float  # the score, with its sign chosen so that lower is better


class RankedPoint(Generic[R]):
    """The mean score of one run, or of several that differ only in their seed or fold. It has the state of the worst.

    With `in_study` the runs are trials, which can win only once they have finished as their settings say. Without
    `is_whole`, some of the point's trials have not begun.
    """

    def __init__(self, runs: Sequence[R], in_study: bool, is_whole: bool = True) -> None:
        self.runs = list(runs)
        self.in_study = in_study
        states = [self._state_of(run) for run in runs]
        self.state = max(states if is_whole else [*states, "waiting"], key=_state_rank)

        scored = [run for run in runs if run.score is not None]
        leading = min(scored or runs, key=lambda run: run.summary.metric == TRAIN_LOSS).summary
        self.metric = leading.metric
        self.lower_is_better = leading.lower_is_better
        scored = [run for run in scored if run.summary.metric == self.metric]
        by_repeat = {_seed_and_fold(run): run for run in scored if run.state != "failed"}
        self.counted = list(by_repeat.values())  # the runs in the mean: each seed and fold once, and no failed one
        self.score, self.spread = _mean_and_spread([run.score for run in self.counted if run.score is not None])
        if any(run.state == "finished" and run not in scored for run in runs):
            self.score = self.spread = None  # a mean over a NaN has no value

    def _state_of(self, run: R) -> str:
        return "steered" if self.in_study and run.state == "finished" and run.is_changed_by_hand else run.state

    @property
    def sort_key(self) -> SortKey:
        is_set_back = self.in_study or self.state in _LOSING_STATES
        cost = math.inf
        if self.score is not None:
            cost = self.score if self.lower_is_better else -self.score
        return SortKey(_state_rank(self.state) if is_set_back else 0, self.metric == TRAIN_LOSS, cost)

    @property
    def can_win(self) -> bool:
        if self.score is None:
            return False
        if self.in_study:
            return self.state == "finished" and self.metric != TRAIN_LOSS
        return self.state not in _LOSING_STATES

    def each_run(self) -> list["RankedPoint[R]"]:
        """Each of the runs as a point of its own."""
        return [RankedPoint([run], self.in_study) for run in self.runs]

    @property
    def best_run(self) -> R:
        return best_first(self.each_run())[0].runs[0]


def best_first(points: Iterable[RankedPoint[R]]) -> list[RankedPoint[R]]:
    """Sort comparable points. Those that tie keep their order."""
    return sorted(points, key=lambda point: point.sort_key)


def winner(points: Iterable[RankedPoint[R]]) -> RankedPoint[R] | None:
    """The best of some comparable points, if any of them can win."""
    return next((point for point in best_first(points) if point.can_win), None)


class _Origin(NamedTuple):
    """The study that a run is a trial of."""

    study: Path
    placing: study_index.Placing | None  # None if the study has left the trial out
    code: str | None = None  # the version of the app's code, for a trial that is left out


class Ranking(Generic[R]):
    """Groups any runs into points and cohorts. Only the first cohort, as a rule the largest, is ranked for a winner."""

    def __init__(self, runs: Sequence[R]) -> None:
        self.differing_settings = _differing_settings(runs)
        self._origins = _find_origins(runs)
        self.points = [self._make_point(group) for group in self._group_repeats(runs)]
        self.cohorts = sorted(self._find_cohorts(), key=self._prominence, reverse=True)
        self.ranked = self.cohorts[0] if self.cohorts else []
        self.best = winner(point for point in self.ranked if not self.is_left_out(point))

    def is_left_out(self, point: RankedPoint[R]) -> bool:
        """Whether a point's study no longer ranks it, as it had other code, other settings or another start."""
        origin = self._origins.get(point.runs[0])
        return origin is not None and origin.placing is None

    def _group_repeats(self, runs: Sequence[R]) -> list[list[R]]:
        """Group the runs by point. A study's are in its own order, so that a tie ends as it does there."""

        def place_in_study(run: R) -> tuple[int, int]:
            origin = self._origins.get(run)
            return (origin.placing.point, origin.placing.position) if origin and origin.placing else (0, 0)

        groups: dict[Hashable, list[R]] = {}
        for run in sorted(runs, key=place_in_study):
            groups.setdefault(self._point_key(run), []).append(run)
        points = []
        for group in groups.values():
            points += [group] if group[0] in self._origins else _split_reruns(group)
        return points

    def _point_key(self, run: R) -> Hashable:
        origin = self._origins.get(run)
        if origin and origin.placing:
            return origin.study, origin.placing.point
        settings = run.summary.settings
        if not settings.keys() & AVERAGED_SETTINGS:
            return run
        values = [settings.get(name) for name in self.differing_settings if name not in _MAY_DIFFER_IN_A_POINT]
        steering = [(ack["s"], display.command(ack)) for ack in run.steering]
        return (origin.study, origin.code) if origin else None, *values, *steering

    def _make_point(self, runs: list[R]) -> RankedPoint[R]:
        origin = self._origins.get(runs[0])
        is_whole = True
        if origin and origin.placing and len(runs) < len(origin.placing.point_folders):
            is_whole = all((origin.study / name / STATUS).exists() for name in origin.placing.point_folders)
        return RankedPoint(runs, in_study=origin is not None, is_whole=is_whole)

    def _find_cohorts(self) -> list[list[RankedPoint[R]]]:
        """Join the points that have a ground for comparison in common, directly or through other points."""
        runs = [run for point in self.points for run in point.runs]
        untold = {run.summary.start.name for run in runs if run.summary.start.task is None}
        grounds = [self._grounds_for_comparison(point, untold) for point in self.points]
        joined: list[set[Hashable]] = []
        for own in grounds:
            overlapping = [others for others in joined if others & own]
            joined = [others for others in joined if not others & own]
            joined.append(own.union(*overlapping))
        return [[point for point, own in zip(self.points, grounds, strict=True) if own <= cohort] for cohort in joined]

    def _grounds_for_comparison(self, point: RankedPoint[R], untold: set[str | None]) -> set[Hashable]:
        """A point compares with those of its study, and with those that have its metric and its task.

        The runs of an earlier dtrain do not tell their task, so their names, the `untold`, stand in for it.
        """
        origin = self._origins.get(point.runs[0])
        if origin and origin.placing is None:
            return {(origin.study, origin.code, point.metric)}
        grounds: set[Hashable] = {origin.study} if origin else set()
        for run in point.runs:
            start = run.summary.start
            if start.task:
                grounds.add((point.metric, point.lower_is_better, start.task))
            if start.name in untold and (point.metric or not origin):
                grounds.add((point.metric, point.lower_is_better, "named", start.name))
        return grounds

    def _prominence(self, cohort: list[RankedPoint[R]]) -> tuple[bool, bool, int]:
        scored = [point for point in cohort if point.score is not None]
        is_validated = any(point.metric != TRAIN_LOSS for point in scored)
        return not self.is_left_out(cohort[0]), is_validated, sum(len(point.runs) for point in scored)


def _split_reruns(runs: list[R]) -> list[list[R]]:
    """Divide runs that have the same settings. A seed that gave two outcomes had other code or data the second time.

    Each seed's first outcome goes to the first point, and so on. The unfinished runs come after the finished ones.
    """
    outcomes_by_repeat: dict[Hashable, list[object]] = {}
    numbers = {}
    for run in sorted(runs, key=lambda run: (run.state != "finished", run.status.get("ts", 0))):
        outcomes = outcomes_by_repeat.setdefault(_seed_and_fold(run), [])
        outcome = run.summary.start.task, run.score
        if outcome not in outcomes:
            outcomes.append(outcome)
        numbers[run] = outcomes.index(outcome)
    return [[run for run in runs if numbers[run] == number] for number in sorted(set(numbers.values()))]


def _find_origins(runs: Sequence[R]) -> dict[R, _Origin]:
    """The origin of each run that is a trial of a study."""
    folders = {run: run.folder.absolute() for run in runs if run.folder}
    placings = {study: study_index.read_placings(study) for study in {folder.parent for folder in folders.values()}}
    origins = {}
    for run, folder in folders.items():
        by_name = placings[folder.parent]
        if by_name is None:
            continue
        if folder.name in by_name:
            origins[run] = _Origin(folder.parent, by_name[folder.name])
        elif code := study_index.code_version(folder):
            origins[run] = _Origin(folder.parent, None, code)
    return origins


def common_goal(points: Iterable[RankedPoint[R]]) -> tuple[str | None, bool]:
    """The metric that most points are scored by, one of validation if any has that, and whether lower is better."""
    goals = Counter((point.metric, point.lower_is_better) for point in points if point.counted)
    return max(goals, key=lambda goal: (goal[0] != TRAIN_LOSS, goals[goal]), default=(None, False))


def _state_rank(state: str) -> int:
    """Lower is better, and an unknown state comes last."""
    return _STATES_BY_RANK.index(state) if state in _STATES_BY_RANK else len(_STATES_BY_RANK)


def _seed_and_fold(run: SummarizedRun) -> tuple[str | None, ...]:
    return tuple(run.summary.settings.get(name) for name in AVERAGED_SETTINGS)


def _mean_and_spread(scores: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation. Each is None where there are too few scores for it."""
    mean = statistics.fmean(scores) if scores else None
    spread = statistics.stdev(scores) if len(scores) > 1 else None
    return mean, spread


def _differing_settings(runs: Sequence[SummarizedRun]) -> list[str]:
    """The settings in which the runs differ. A run from before dtrain had a setting counts as having its default."""
    summaries = [run.summary for run in runs if run.summary.settings]
    defaults = {
        name: value
        for summary in summaries
        for name, value in summary.settings.items()
        if summary.start.origins.get(name) == DEFAULT
    }
    settings = [defaults | summary.settings for summary in summaries]
    differing = {name for values in settings for name, _ in values.items() ^ settings[0].items()}
    names = dict.fromkeys(name for summary in summaries for name in summary.settings)
    return [name for name in names if name in differing and name not in HIDDEN_SETTINGS]
