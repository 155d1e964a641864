"""The one ranking of runs, which a study's table, its best.ini, `dtrain runs` and the dashboard share.

point    the runs that differ only in their seed or fold. Their mean is what is ranked
cohort   the points whose scores can be compared with each other
"""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from dtrain.config.settings import OPERATIONAL_SETTINGS
from dtrain.config.sources import DEFAULT
from dtrain.link import display
from dtrain.link.status import STATUS
from dtrain.summaries import study_index
from dtrain.summaries.run import UNDER_WAY, WAITING, SummarizedRun
from dtrain.summaries.summary import TRAIN_LOSS

AVERAGED_SETTINGS = ("random_seed", "fold")
HIDDEN_SETTINGS = ("model_dir", "work_dir", "port", "dashboard", "gpu0")  # they say nothing in a comparison
_MAY_DIFFER_IN_A_POINT = {*AVERAGED_SETTINGS, *OPERATIONAL_SETTINGS} - {"name", "tag", "data_dir"}
_STATES_BY_RANK = ("finished", "steered", "pruned", "stopped", *UNDER_WAY, "dead", "failed")
_LOSING_STATES = ("pruned", "failed")
_UNDER_WAY_RANK = _STATES_BY_RANK.index("pruned") - 0.5  # of a trial that has a score, and may still win
# An evolving study makes a member by these, so they are no choice of the user's.
_DESCENT_SETTINGS = ("fork_from", "fork_at", "schedule")

R = TypeVar("R", bound=SummarizedRun)


class SortKey(NamedTuple):
    """Orders comparable points, the best first."""

    state_rank: float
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
        self.state = max(states if is_whole else [*states, WAITING], key=_state_rank)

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
        cost = math.inf
        if self.score is not None:
            cost = self.score if self.lower_is_better else -self.score
        return SortKey(self._rank_of_state(), self.metric == TRAIN_LOSS, cost)

    def _rank_of_state(self) -> float:
        if not self.in_study and self.state not in _LOSING_STATES:
            return 0
        if self.state in UNDER_WAY and self.score is not None:
            return _UNDER_WAY_RANK
        return _state_rank(self.state)

    @property
    def can_win(self) -> bool:
        if self.score is None:
            return False
        if self.in_study:
            return self.state == "finished" and self.metric != TRAIN_LOSS
        return self.state not in _LOSING_STATES

    @cached_property
    def singles(self) -> list["RankedPoint[R]"]:
        """Each of the runs as a point of its own."""
        return [RankedPoint([run], self.in_study) for run in self.runs]

    @cached_property
    def best_run(self) -> R:
        return best_first(self.singles)[0].runs[0]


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


class RankedStudy(NamedTuple, Generic[R]):
    """A study, and those of its points of which some trial has begun."""

    folder: Path
    plan: study_index.StudyIndex
    points: dict[int, RankedPoint[R]]  # by their place in the plan


class Ranking(Generic[R]):
    """Groups any runs into points and cohorts. Only the first cohort, as a rule the largest, is ranked for a winner."""

    def __init__(self, runs: Sequence[R]) -> None:
        self.runs = list(runs)
        folders = {run: run.folder.absolute() for run in runs if run.folder}
        parents = {folder.parent for folder in folders.values()}
        self._placings = {parent: study_index.read_placings(parent) for parent in parents}
        self._origins = _find_origins(folders, self._placings)
        for run in runs:
            run.is_left_out = run in self._origins and self._origins[run].placing is None
        self.settings = {run: self._compared_settings(run) for run in runs}  # formatted as text
        self.differing_settings = _differing_settings(self.settings)
        self.points = [self._make_point(group) for group in self._group_repeats(runs)]
        cohorts = [part for cohort in self._find_cohorts() for part in self._split_by_code(cohort)]
        self.cohorts = sorted(cohorts, key=self._prominence, reverse=True)
        self.ranked = self.cohorts[0] if self.cohorts else []
        self.best = winner(point for point in self.ranked if not self.is_left_out(point))

    @cached_property
    def averaged_settings(self) -> list[str]:
        """Those of the seed and the fold that differ within some point."""
        return [
            name
            for name in AVERAGED_SETTINGS
            if any(len({self.settings[run].get(name) for run in point.runs} - {None}) > 1 for point in self.points)
        ]

    @property
    def is_outdated(self) -> bool:
        """Whether some study has changed its index since."""
        return any(study_index.read_placings(folder) is not known for folder, known in self._placings.items())

    def is_left_out(self, point: RankedPoint[R]) -> bool:
        """Whether a point's study no longer ranks it, as it had other code, other settings or another start."""
        return point.runs[0].is_left_out

    def studies(self) -> list[RankedStudy[R]]:
        """The studies that the runs are trials of."""
        by_folder: dict[Path, RankedStudy[R]] = {}
        for point in self.points:
            origin = self._origins.get(point.runs[0])
            if origin and origin.placing:
                study = by_folder.setdefault(origin.study, RankedStudy(origin.study, origin.placing.plan, {}))
                study.points[origin.placing.point] = point
        return [by_folder[folder] for folder in sorted(by_folder)]

    def setting_values(self, run: R) -> dict[str, Any]:
        """The values of the settings that a run is compared by."""
        return run.summary.start.settings | self._settings_from_study(run)

    def _compared_settings(self, run: R) -> dict[str, str]:
        given = self._settings_from_study(run)
        if not given:
            return run.summary.settings
        own = {name: value for name, value in run.summary.settings.items() if name not in _DESCENT_SETTINGS}
        return own | {name: display.setting_in_full(value) for name, value in given.items()}

    def _settings_from_study(self, run: R) -> dict[str, Any]:
        """The settings of a trial that its own journal does not tell, and its study does.

        One that failed before its start has no others. An evolved one was started with its first ancestor's, and a
        schedule that leads to its own.
        """
        placing = self._placing(run)
        if not (placing and run.folder):
            return {}
        journal_tells_all = run.summary.settings and not placing.plan.lineage
        return {} if journal_tells_all else placing.plan.settings.get(run.folder.name, {})

    def _placing(self, run: R) -> study_index.Placing | None:
        origin = self._origins.get(run)
        return origin.placing if origin else None

    def _group_repeats(self, runs: Sequence[R]) -> list[list[R]]:
        """Group the runs by point. A study's are in its own order, so that a tie ends as it does there."""

        def place_in_study(run: R) -> tuple[int, int]:
            placing = self._placing(run)
            return (placing.point, placing.position) if placing else (0, 0)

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
        if origin and origin.placing:
            folders = origin.placing.plan.points[origin.placing.point]
            is_whole = len(runs) == len(folders) or all((origin.study / name / STATUS).exists() for name in folders)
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

    def _split_by_code(self, cohort: list[RankedPoint[R]]) -> list[list[RankedPoint[R]]]:
        """Part the studies that have different code. Runs that are no trials stay with the most prominent."""
        by_code: dict[str | None, list[RankedPoint[R]]] = {}
        for point in cohort:
            placing = self._placing(point.runs[0])
            by_code.setdefault(placing.plan.code if placing else None, []).append(point)
        of_no_study = by_code.pop(None, [])
        if len(by_code) < 2:
            return [cohort]
        first, *others = sorted(by_code.values(), key=self._prominence, reverse=True)
        return [first + of_no_study, *others]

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


def _find_origins(folders: Mapping[R, Path], placings: Mapping[Path, study_index.Placings | None]) -> dict[R, _Origin]:
    """The origin of each run that is a trial of a study. `placings` has those of each folder that holds a run."""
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


def _differing_settings(settings_by_run: Mapping[R, dict[str, str]]) -> list[str]:
    """The settings in which the runs differ. A run from before dtrain had a setting counts as having its default.

    One that never started differs only in those that it is known to have had.
    """
    started = {run: own for run, own in settings_by_run.items() if run.summary.settings}
    first = next(iter(started.values() or settings_by_run.values()), {})
    names = dict.fromkeys(chain(first, *settings_by_run.values()))
    partly_known = {name for own in started.values() if len(own) < len(names) for name in names.keys() - own.keys()}
    defaults = {
        name: own[name]
        for run, own in started.items()
        for name in partly_known & own.keys()
        if run.summary.start.origins.get(name) == DEFAULT
    }
    reference = defaults | first
    differing: set[str] = set()
    for run, own in settings_by_run.items():
        unlike = (defaults | own).items() ^ reference.items() if run in started else own.items() - reference.items()
        differing.update(name for name, _ in unlike)
    return [name for name in names if name in differing and name not in HIDDEN_SETTINGS]
