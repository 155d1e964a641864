"""A study's card: its progress, best point, folds and lineage. Its text is in assets/study_card.html."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from dtrain.errors import Error
from dtrain.link import display
from dtrain.summaries.filtering import natural_key
from dtrain.summaries.lineage import Lineage
from dtrain.summaries.progress import StudyProgress
from dtrain.summaries.ranking import AVERAGED_SETTINGS, RankedPoint, RankedStudy, Ranking, best_first, winner
from dtrain.viz.parts.lineage import LineageLayout, LineageView
from dtrain.viz.runs.sources import RunSource

Point = RankedPoint[RunSource]


class FoldCell(NamedTuple):
    """A point's trials on one fold. There is one for each seed."""

    name: str  # of the first, or "" if none has begun
    state: str
    score: float | None


class PointRow(NamedTuple):
    """A point of a study, as its card shows it."""

    name: str  # of its best trial
    label: str  # its swept settings
    state: str
    metric: str | None
    score: float | None
    spread: float | None
    folds: tuple[FoldCell, ...]


class StudyCard(NamedTuple):
    """All that a card shows, apart from whether the study is running."""

    folder: Path
    name: str
    progress: StudyProgress
    best: PointRow | None
    folds: tuple[str, ...]  # none unless the study has several
    points: tuple[PointRow, ...]  # best first, if it has folds
    lineage: LineageView | None


def describe_studies(ranking: Ranking[RunSource], roots: Sequence[Path]) -> list[StudyCard]:
    """A card for each study that is on the page whole, rather than by the folders of some trials."""
    studies = ranking.studies()
    return [_describe(study) for study in studies if not any(root.parent == study.folder for root in roots)]


def _describe(study: RankedStudy[RunSource]) -> StudyCard:
    lineage = _read_lineage(study)
    progress = StudyProgress.of(study, lineage)
    points = best_first(study.points.values())
    best = winner(points)
    folds = sorted({_fold_of(settings) for settings in study.plan.settings.values()}, key=natural_key)
    if len(folds) < 2:
        folds = []
    lineage_view = None
    if lineage:
        best_member = next((number for number, point in study.points.items() if point is best), None)
        lineage_view = LineageLayout(study, lineage, best_member if progress.is_over else None).view()
    return StudyCard(
        folder=study.folder,
        name=_name(study, points[0].runs[0]),
        progress=progress,
        best=_point_row(study, best, []) if best else None,
        folds=tuple(folds),
        points=tuple(_point_row(study, point, folds) for point in points) if folds else (),
        lineage=lineage_view,
    )


def _name(study: RankedStudy[RunSource], trial: RunSource) -> str:
    below_roots = PurePath(trial.name).parent
    return str(below_roots) if below_roots.name else display.printable(study.folder.name)


def _read_lineage(study: RankedStudy[RunSource]) -> Lineage | None:
    """The lineage, if the study has one that can be read. A damaged one must not cost the page the rest."""
    with suppress(OSError, Error):
        return Lineage.read(study.folder / study.plan.lineage) if study.plan.lineage else None
    return None


def _swept_settings(study: RankedStudy[RunSource], run: RunSource) -> dict[str, object]:
    assert run.folder
    return study.plan.settings.get(run.folder.name, {})


def _fold_of(settings: dict[str, object]) -> str:
    return display.setting(settings.get("fold"))


def _point_row(study: RankedStudy[RunSource], point: Point, folds: Sequence[str]) -> PointRow:
    swept = _swept_settings(study, point.runs[0])
    label = " ".join(f"{name}={display.setting(swept[name])}" for name in swept if name not in AVERAGED_SETTINGS)
    cells = [_fold_cell([run for run in point.runs if _fold_of(_swept_settings(study, run)) == fold]) for fold in folds]
    return PointRow(point.best_run.name, label, point.state, point.metric, point.score, point.spread, tuple(cells))


def _fold_cell(runs: Sequence[RunSource]) -> FoldCell:
    if not runs:
        return FoldCell("", "not begun", None)
    seeds = RankedPoint(runs, in_study=True)
    return FoldCell(runs[0].name, seeds.state, seeds.score)
