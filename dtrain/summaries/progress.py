"""How far a study has come."""

from typing import NamedTuple, Self

from dtrain.summaries.lineage import Lineage
from dtrain.summaries.ranking import R, RankedStudy
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.summary import finite_or_none

ENDED_STATES = ("finished", "pruned", "failed")


class StudyProgress(NamedTuple):
    """The counts of a study's trials. Of one that evolves, only the present population's count."""

    trials: int  # with those that have not begun
    ended: int
    not_begun: int
    share: float  # of the trials' steps that are taken, or that will never be
    rung: float | None  # the share of the steps at which the next halving is
    round: int  # the present one, counted from 1
    rounds: int  # 0 if the study does not evolve

    @classmethod
    def of(cls, study: RankedStudy[R], lineage: Lineage | None) -> Self:
        plan = study.plan
        numbers = lineage.population if lineage else range(len(plan.points))
        repeats = len(plan.points[0]) if plan.points else 1
        trials = repeats * (len(numbers) + plan.points_to_come)
        runs = [run for number in numbers if number in study.points for run in study.points[number].runs]
        rounds_over = len(lineage.rounds) if lineage else 0
        least_share = rounds_over / plan.rounds if plan.rounds else 0  # a new member begins where its parent is
        shares = [max(_share_done(run), least_share) for run in runs] + [least_share] * (trials - len(runs))
        return cls(
            trials=trials,
            ended=sum(run.state in ENDED_STATES for run in runs),
            not_begun=trials - len(runs),
            share=sum(shares) / max(trials, 1),
            rung=plan.rung,
            round=rounds_over + 1,
            rounds=plan.rounds,
        )

    @property
    def is_over(self) -> bool:
        return self.ended == self.trials


def _share_done(run: SummarizedRun) -> float:
    if run.state in ENDED_STATES:
        return 1
    total = run.summary.start.total
    return min((finite_or_none(run.status.get("step")) or 0) / total, 1) if total else 0
