"""Population-based training: after each round, the worse half gives way to changed forks of the best.

A fork's changes are entries that are added to its parent's `schedule`, so the first settings and the last schedule
repeat a whole line of descent in one run. Each selection is written to the lineage before anything follows from it.
"""

import math
import random
import statistics
from itertools import cycle
from pathlib import Path
from typing import Any

from dtrain.errors import ConfigError
from dtrain.link.folders import status_of
from dtrain.storage.run_dir import read_stored
from dtrain.studies import scores
from dtrain.studies.catalog import Catalog, Descent, Trial
from dtrain.studies.claims import Claims
from dtrain.studies.plan import StudyPlan
from dtrain.studies.scores import Score
from dtrain.studies.space import Point, Range
from dtrain.studies.strategies import mutation
from dtrain.studies.strategies.base import Strategy, Task
from dtrain.studies.strategies.scoreboard import Scoreboard
from dtrain.summaries.lineage import LINEAGES_FOLDER, Lineage, Member, MemberRun, Round
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.study_index import StudyIndex

DEFAULT_POPULATION = 8
DEFAULT_ROUNDS = 8
REPLACED_SHARE = 1 / 2  # of the population, in each round; rounded down
PARENT_SHARE = 1 / 4  # rounded up
RATE = "lr_initial"


def first_population(plan: StudyPlan, size: int | None) -> list[Point]:
    """The points that a population starts from. Raises ConfigError if the study cannot evolve."""
    _check_can_evolve(plan)
    size = size or DEFAULT_POPULATION
    if size < 2:
        raise ConfigError("trials = 1: a population needs two members or more.")
    return mutation.first_points(plan.space.axes, size, random.Random(plan.config.ctx.random_seed))


def _check_can_evolve(plan: StudyPlan) -> None:
    config = plan.config
    if not plan.space.steerable_axes:
        raise ConfigError(
            "evolve changes the rate and the live settings while the trials train, and none of those is swept."
            " Add one, as in lr_initial = {log: [1e-4, 1]}."
        )
    rates = plan.space.axes.get(RATE, [])
    if 0 in ([rates.low] if isinstance(rates, Range) else rates):
        raise ConfigError(f"evolve multiplies the rate, so {RATE} cannot be 0. Start its values above that.")
    if config.ctx.replay:
        raise config.setting_error("replay", "evolve does the steering itself. Give those commands as a schedule")
    if taken := config.schema.shadowed & {"fork_from", "fork_at"}:
        raise ConfigError(f"evolve needs dtrain's setting {min(taken)}, and the app has its own. Rename that.")


class Evolution(Strategy):
    """Trains a population for so many `rounds` of equal length, from the `first_points`."""

    stops_at_rungs = True

    def __init__(
        self,
        plan: StudyPlan,
        catalog: Catalog,
        root: Path,
        first_points: list[Point],
        rounds: int,
        claims: Claims,
        scoreboard: Scoreboard,
    ) -> None:
        self._plan = plan
        self._space = plan.space
        self._catalog = catalog
        self._root = root
        self._round_count = rounds
        self._claims = claims
        self._scoreboard = scoreboard
        self._trials: dict[int, list[Trial]] = {}  # by member
        self._discarded: set[Path] = set()  # the trials whose checkpoints are known to be gone
        self._is_over = False

        names = catalog.evolution_names(first_points, rounds)
        self._name = next((name for name in names if self._lineage_path(name).exists()), names[-1])
        self._path = self._lineage_path(self._name)
        first_members = [self._first_member(number, point) for number, point in enumerate(first_points)]
        self.lineage = Lineage(members=first_members)
        if claims.acquire(f"{self._name}-round-0") and not self._path.exists():
            self.lineage.write(self._path)
        self._load_lineage()

    def _lineage_path(self, name: str) -> Path:
        return self._root / LINEAGES_FOLDER / f"{name}.json"

    def _load_lineage(self) -> None:
        if self._path.exists():  # or another host is about to write the first members, which this one has too
            self.lineage = Lineage.read(self._path)

    # What the scheduler asks.

    def trials_by_point(self) -> list[list[Trial]]:
        return [self._trials_of(member) for member in range(len(self.lineage.members))]

    def index(self) -> StudyIndex:
        lineage = str(self._path.relative_to(self._root))
        return super().index().model_copy(update={"lineage": lineage, "rounds": self._round_count})

    @property
    def is_complete(self) -> bool:
        return self._is_over

    def advance(self) -> list[Task]:
        self._load_lineage()
        while True:
            self._retire_replaced()
            number = len(self.lineage.rounds) + 1
            tasks = [task for member in self.lineage.population for task in self._tasks(member, number)]
            if pending := [task for task in tasks if not self._scoreboard.score(task)]:
                return self._without_awaited_parents(pending)
            # A population in which all have failed is left as it is, for the next start to try again.
            self._is_over = number == self._round_count or all(self._has_failed(task) for task in tasks)
            if self._is_over or not self._claims.acquire(f"{self._name}-round-{number}"):
                return []
            self._load_lineage()
            if len(self.lineage.rounds) < number:  # or a process that has since ended did it just now
                self._select(number)

    def _tasks(self, member: int, round_number: int) -> list[Task]:
        """A member's tasks in a round. It is scored as it stands, since its best score may be its parent's."""
        return [Task(trial, round_number / self._round_count, scores_best=False) for trial in self._trials_of(member)]

    def _has_failed(self, task: Task) -> bool:
        return self._scoreboard.score(task) == Score({})

    def _without_awaited_parents(self, pending: list[Task]) -> list[Task]:
        """Hold back each trial that a fork has yet to copy. It could otherwise train on, and drop that checkpoint."""
        awaited = {
            task.trial.descent.parent for task in pending if task.trial.descent and not _has_copied(task.trial.folder)
        }
        return [task for task in pending if task.trial.folder not in awaited]

    # The selection.

    def _select(self, round_number: int) -> None:
        """End a round: replace the worse members, and any that has no score, by forks of the best."""
        population = self.lineage.population
        results = {
            member: [self._scoreboard.score(task) or Score({}) for task in self._tasks(member, round_number)]
            for member in population
        }
        costs = {member: statistics.fmean(score.cost for score in results[member]) for member in population}
        ranked = sorted(population, key=costs.__getitem__)
        survivor_count = len(ranked) - math.floor(REPLACED_SHARE * len(ranked))
        survivors = [member for member in ranked[:survivor_count] if costs[member] < math.inf]
        parents = list(filter(self._can_be_forked, survivors))[: math.ceil(PARENT_SHARE * len(ranked))]
        replaced = [member for member in ranked if member not in survivors] if parents else []

        rng = random.Random(f"{self._plan.config.ctx.random_seed} {round_number}")
        for _, parent in zip(replaced, cycle(parents)):
            self.lineage.members.append(self._child_of(parent, round_number, rng))
        mean_scores = {member: _mean_value(results[member]) for member in population}
        self.lineage.rounds.append(Round(scores=mean_scores, replaced=replaced))
        self.lineage.write(self._path)

    def _can_be_forked(self, member: int) -> bool:
        """Whether a member has trained, has steps left, and has had no change that its schedule would not repeat."""
        for own in self.lineage.members[member].runs:
            run = SummarizedRun.from_folder(self._root / own.folder)
            if run.state == "finished" or run.status["step"] <= own.step or run.is_changed_by_hand:
                return False
        return True

    def _first_member(self, number: int, point: Point) -> Member:
        return Member(values=point, runs=[MemberRun(folder=name) for name in self._folder_names(number, point)])

    def _child_of(self, parent_number: int, round_number: int, rng: random.Random) -> Member:
        parent = self.lineage.members[parent_number]
        point = mutation.mutated(parent.values, self._space.axes, self._space.steerable_axes, rng)
        commands = _commands_between(self._space.settings_at(parent.values), self._space.settings_at(point))
        runs = []
        for folder, forked in zip(self._folder_names(len(self.lineage.members), point), parent.runs, strict=True):
            step = status_of(self._root / forked.folder)["step"]
            entries = [[f"{step} steps", *command] for command in commands]
            runs.append(MemberRun(folder=folder, step=step, schedule=[*forked.schedule, *entries]))
        return Member(values=point, parent=parent_number, born=round_number, runs=runs)

    def _retire_replaced(self) -> None:
        """Mark the trials of the replaced members as pruned, and delete the checkpoints of those and of failed ones."""
        for member, round_number in self.lineage.replaced.items():
            for task in self._tasks(member, round_number):
                folder = task.trial.folder
                self._scoreboard.prune(task, f"in the worse half after round {round_number} of {self._round_count}")
                if folder in self._discarded or status_of(folder)["state"] not in ("pruned", "failed"):
                    continue
                if scores.discard_checkpoints(folder):
                    self._discarded.add(folder)

    # The trials.

    def _folder_names(self, member: int, point: Point) -> list[str]:
        settings = self._space.settings_at(point)
        return [self._catalog.member_folder(self._name, member, settings | repeat) for repeat in self._space.repeats]

    def _trials_of(self, member: int) -> list[Trial]:
        if member not in self._trials:
            self._trials[member] = [self._make_trial(member, index) for index in range(len(self._space.repeats))]
        return self._trials[member]

    def _make_trial(self, number: int, index: int) -> Trial:
        """A member's trial for the seed and fold that have this index."""
        member = self.lineage.members[number]
        run = member.runs[index]
        settings = self._space.settings_at(member.values) | self._space.repeats[index]
        if member.parent is None:
            return self._catalog.member_trial(settings, self._root / run.folder)
        parent = self._trials_of(member.parent)[index]
        founder = parent.descent.founder if parent.descent else parent
        schedule = [*founder.record.settings["schedule"], *run.schedule]
        descent = Descent(founder, parent.folder, run.step, schedule)
        return Trial(settings, self._root / run.folder, founder.record, descent)


def _commands_between(old: dict[str, Any], new: dict[str, Any]) -> list[list[Any]]:
    """The commands that change the settings from the old to the new. The rate keeps the shape of its curve."""
    return [
        ["scale", new[key] / old[key]] if key == RATE else ["set", key, new[key]] for key in new if new[key] != old[key]
    ]


def _has_copied(fork: Path) -> bool:
    """Whether a fork has all that it needs of its parent's folder."""
    stored = read_stored(fork)
    return bool(stored and stored.fork and stored.fork.copied)


def _mean_value(results: list[Score]) -> float | None:
    values = [score.value for score in results if score.value is not None]
    return statistics.fmean(values) if len(values) == len(results) else None
