"""The charts of an evolving study: each member's score and settings over the rounds. assets/lineage.html draws them."""

from typing import NamedTuple

from dtrain.link import display
from dtrain.summaries.lineage import Lineage
from dtrain.summaries.ranking import RankedStudy, common_goal
from dtrain.viz.parts.axes import Axis, score_axis, setting_axis
from dtrain.viz.parts.study import MAX_SETTINGS
from dtrain.viz.runs.sources import RunSource

Scores = dict[int, float | None]  # of a member, by the number of rounds that were over


class MemberLine(NamedTuple):
    """A member on one chart. Its line begins on its parent's."""

    number: int
    names: tuple[str, ...]  # of its runs
    kind: str  # "best" for the leader and its ancestors, or else "pruned" once it is replaced, or else "finished"
    points: tuple[tuple[int, float], ...]  # each is a number of rounds, and a position on the axis
    text: str


class LineageChart(NamedTuple):
    """The score or one setting, over the rounds."""

    title: str
    ticks: tuple[tuple[float, str], ...]
    lines: tuple[MemberLine, ...]
    has_dots: bool


class LineageView(NamedTuple):
    """All that the page shows of a lineage."""

    rounds: int
    charts: tuple[LineageChart, ...]
    leader: str  # what the member is called whose descent is marked, or "" if there is none yet
    settings: tuple[str, ...]
    descent: tuple[tuple[int, int, tuple[str, ...]], ...]  # each ancestor's first step, its number and its values


class LineageLayout:
    """Lays out a study's lineage. `winner` is the number of its best member, if the study is over."""

    def __init__(self, study: RankedStudy[RunSource], lineage: Lineage, winner: int | None) -> None:
        self._study = study
        self._lineage = lineage
        self._replaced = lineage.replaced
        self._winner = winner
        self._metric, self._lower_is_better = common_goal(study.points.values())
        leader = self._leader_of_last_round() if winner is None else winner
        self._descent = [] if leader is None else lineage.line_of_descent(leader)

    def view(self) -> LineageView:
        members = self._lineage.members
        settings = tuple(members[0].values)
        charts = [*self._score_charts(), *map(self._setting_chart, settings[:MAX_SETTINGS])]
        descent = tuple(
            (members[number].runs[0].step, number, tuple(map(display.setting, members[number].values.values())))
            for number in self._descent
        )
        leader = "the best" if self._winner is not None else f"the leader after round {len(self._lineage.rounds)}"
        return LineageView(self._study.plan.rounds, tuple(charts), leader if descent else "", settings, descent)

    def _leader_of_last_round(self) -> int | None:
        last_scores = self._lineage.rounds[-1].scores if self._lineage.rounds else {}
        scores = {number: score for number, score in last_scores.items() if score is not None}
        choose_best = min if self._lower_is_better else max
        return choose_best(scores, key=scores.__getitem__, default=None)

    def _scores_of(self, number: int) -> Scores:
        """A member's score after each of its rounds. After the last round it is the one that the study ranks."""
        rounds = enumerate(self._lineage.rounds, 1)
        scores = {count: ended.scores[number] for count, ended in rounds if number in ended.scores}
        point = self._study.points.get(number)
        is_in_last_round = len(self._lineage.rounds) + 1 == self._study.plan.rounds and number not in self._replaced
        if is_in_last_round and point and point.state == "finished":
            scores[self._study.plan.rounds] = point.score
        return scores

    def _score_charts(self) -> list[LineageChart]:
        """The chart of the scores, once there is one."""
        members = self._lineage.members
        scores = [self._scores_of(number) for number in range(len(members))]
        all_scores = [score for own in scores for score in own.values()]
        if not self._metric or all(score is None for score in all_scores):
            return []
        axis = score_axis(self._metric, all_scores, self._lower_is_better)
        lines = []
        for number, (member, own) in enumerate(zip(members, scores, strict=True)):
            if own:
                inherited = {} if member.parent is None else {member.born: scores[member.parent][member.born]}
                points = [(count, axis.positions[score]) for count, score in (inherited | own).items()]
                text = f"{self._metric} {display.number(own[max(own)])} after round {max(own)}"
                lines += self._pieces(number, points, text)
        return [_chart(axis, lines, has_dots=True)]

    def _setting_chart(self, name: str) -> LineageChart:
        members = self._lineage.members
        values = [display.setting_in_full(member.values[name]) for member in members]
        axis = setting_axis(name, values)
        lines = []
        for number, member in enumerate(members):
            position = axis.positions[values[number]]
            last_round = self._replaced.get(number, len(self._lineage.rounds) + 1)
            points = [] if member.parent is None else [(member.born, axis.positions[values[member.parent]])]
            points += [(count, position) for count in range(member.born, last_round + 1)]
            lines += self._pieces(number, points, f"{name} {display.setting(member.values[name])}")
        return _chart(axis, lines, has_dots=False)

    def _pieces(self, number: int, points: list[tuple[int, float]], text: str) -> list[MemberLine]:
        """A member's line, and for an ancestor of the leader also the part of it that the leader has inherited."""
        member = self._lineage.members[number]
        point = self._study.points.get(number)
        names = tuple(run.name for run in point.runs) if point else ()
        origin = "" if member.parent is None else f", from member {member.parent}"
        kind = "pruned" if number in self._replaced else "finished"
        whole = MemberLine(number, names, kind, tuple(points), f"member {number}{origin}: {text}")
        if number not in self._descent:
            return [whole]
        heirs = self._descent[self._descent.index(number) + 1 :]
        last_round = self._lineage.members[heirs[0]].born if heirs else self._study.plan.rounds
        return [whole, whole._replace(kind="best", points=tuple(point for point in points if point[0] <= last_round))]


def _chart(axis: Axis, lines: list[MemberLine], has_dots: bool) -> LineageChart:
    bottom_up = sorted(lines, key=lambda line: ("pruned", "finished", "best").index(line.kind))
    return LineageChart(axis.name, tuple(axis.ticks), tuple(bottom_up), has_dots)
