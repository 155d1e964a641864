"""`dt.sweep`: a study from its settings to its table."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dtrain import log
from dtrain.cluster import launch
from dtrain.config.opt import Opt
from dtrain.config.paths import FilePath, address_of
from dtrain.errors import ConfigError, Error
from dtrain.estimator import Estimator
from dtrain.link import display
from dtrain.link.folders import find_runs
from dtrain.link.status import STATUS
from dtrain.reporting.terminal import Terminal
from dtrain.run.invocation import CommandLine
from dtrain.run.resolve import collect_settings
from dtrain.run.signals import Signals
from dtrain.storage import remote_runs
from dtrain.storage.run_dir import new_folder
from dtrain.studies import results, versions
from dtrain.studies.catalog import Catalog
from dtrain.studies.claims import Claims
from dtrain.studies.ensemble import App
from dtrain.studies.plan import StudyPlan, format_settings
from dtrain.studies.remote_study import mirrored
from dtrain.studies.resources import Resources
from dtrain.studies.results import Study
from dtrain.studies.scheduler import Scheduler
from dtrain.studies.space import Space
from dtrain.studies.strategies import evolution
from dtrain.studies.strategies.base import Strategy, Task
from dtrain.studies.strategies.evolution import Evolution
from dtrain.studies.strategies.halving import Halving
from dtrain.studies.strategies.scoreboard import Scoreboard
from dtrain.studies.strategies.search import Search
from dtrain.studies.trial import TrialRunner
from dtrain.studies.workers import WorkerPool
from dtrain.summaries.best_trial import BEST_INI
from dtrain.summaries.lineage import Lineage
from dtrain.summaries.ranking import AVERAGED_SETTINGS
from dtrain.summaries.study_index import check_index_is_ours
from dtrain.utils.files import explain_write_errors
from dtrain.utils.text_table import text_table
from dtrain.viz.launch import Dashboard


def sweep(
    estimator: type[Estimator],
    space: Mapping[str, Any] | None = None,
    config: FilePath | Sequence[FilePath] | None = None,
    *,
    trials: int | None = None,
    jobs: int | None = None,
    prune: bool = False,
    evolve: bool | None = None,
    evolve_rounds: int | None = None,
    keep_trials: bool = False,
    command_line: CommandLine | None = None,
    **settings: Any,
) -> Study:
    """Train a trial for each point of `space` and each seed and fold, in folders under `model_dir`, and rank them.

    `space` gives each swept setting its choices or a range, as in `{"optim": ["SGD", "AdamW"], "lr_initial":
    {"log": [1e-4, 0.1]}}`. By default it is the [sweep] of `config`. The other settings hold for every trial.

    With `trials`, Optuna chooses that many points. `jobs` trials run at once. With `prune`, poor trials stop early.
    The same call resumes the study, or joins it from another host. After a signal it raises KeyboardInterrupt.

    With `evolve`, the `trials` are a population, 8 by default. After each of `evolve_rounds` rounds but the last, also
    8 by default, the worse half goes on from the state of the best, with changes to the rate and the live settings.

    After a change of the app's code, the trials are run again. With `keep_trials` the earlier ones still count.
    """
    if evolve is not None and "evolve" in estimator.Settings.model_fields:  # it is the app's own setting
        settings["evolve"] = evolve
        evolve = None
    plan = StudyPlan(*collect_settings(estimator, config, command_line, settings), space)
    ctx = plan.config.ctx
    secrets = list(plan.config.secrets.values())
    trials = _parse_count("trials", trials)
    rounds = _count_rounds(evolve, evolve_rounds, prune)
    first_points = evolution.first_population(plan, trials) if rounds else plan.space.grid(trials)
    point_count = len(first_points) if first_points else (trials or 0)
    trial_count = point_count * len(plan.space.repeats)
    resources = Resources(ctx, _parse_count("jobs", jobs), trial_count, same_bits=bool(rounds))
    root = _study_folder(ctx)
    resume_hint = "repeat the command"
    if ctx.model_dir is None:
        resume_hint += f" with model_dir = {address_of(root)}"

    with Terminal.attached(ctx, launch.rank()), log.masking_secrets(secrets), mirrored(root):
        with ExitStack() as stack:
            signals = stack.enter_context(Signals().installed())
            with explain_write_errors(root):
                claims = stack.enter_context(closing(Claims(root)))
            size = _describe_size(plan.space, point_count, bool(first_points), rounds)
            log.std.info("study   %s: %s; %s", address_of(root), size, resources)
            catalog = Catalog(plan, root, versions.register(estimator, root, keep_trials))
            scoreboard = Scoreboard(claims)
            strategy: Strategy
            if first_points and rounds:
                strategy = Evolution(plan, catalog, root, first_points, rounds, claims, scoreboard)
            else:
                points = first_points or stack.enter_context(closing(Search(plan, catalog, root, point_count, claims)))
                strategy = Halving(catalog, points, prune, scoreboard)
            if ctx.dashboard and launch.is_chief():
                dashboard = stack.enter_context(closing(Dashboard(root.absolute())))
                print(f"page    {dashboard.url}", flush=True)
            goes_by_scores = strategy.stops_at_rungs or not first_points
            needs_scores = goes_by_scores and not plan.config.builtin("folds")  # a fold is always scored
            invocation = command_line.invocation if command_line and launch.size() == 1 else None
            runner = TrialRunner(estimator, catalog.version.name, secrets, needs_scores, invocation)
            workers = stack.enter_context(closing(WorkerPool[Task](runner, resources.jobs)))
            scheduler = Scheduler(plan, catalog, root, strategy, scoreboard, claims, workers, resources)
            signals.defer(lambda: None)  # the scheduler polls for signals
            try:
                state = scheduler.run(signals)
            except KeyboardInterrupt:
                log.std.info("To resume the study, %s", resume_hint)
                raise
        trials_by_point = strategy.trials_by_point()
        app = App(estimator, {key: plan.config.values[key] for key in plan.config.given_secrets()})
        study = results.collect(state, trials_by_point, plan.space.keys, root, bool(rounds), app)
        results.write_best_file(study, trials_by_point)
        _check_not_all_failed(study)
        _log_results(study, strategy.lineage if isinstance(strategy, Evolution) else None, resume_hint)
    return study


def _count_rounds(evolve: bool | None, evolve_rounds: Any, prune: bool) -> int:
    """The number of rounds in which the study evolves, or 0 if it does not. To give the number implies `evolve`."""
    rounds = _parse_count("evolve_rounds", evolve_rounds) or (evolution.DEFAULT_ROUNDS if evolve else 0)
    if rounds and prune:
        raise ConfigError("evolve replaces the worse trials, and prune would stop them. Give only one of the two.")
    return rounds


def _parse_count(name: str, value: Any) -> int | None:
    """Parse an optional positive integer, which is text if it comes from the command line."""
    if value is None:
        return None
    if not (str(value).isdecimal() and int(value) > 0):
        raise ConfigError(f"{name} = {value}: it should be a whole number of 1 or more.")
    return int(value)


def _study_folder(ctx: Opt) -> Path:
    """Return `model_dir` if a study may use it, or without one a new folder in `work_dir`."""
    if ctx.model_dir is None:
        if launch.size() > 1:
            raise ConfigError("The tasks of a launcher share a study through its folder. Give model_dir.")
        return new_folder(ctx.work_dir, ctx.name or "study", ctx.tag)
    remote_runs.refresh_below(ctx.model_dir, depth=1)
    if (ctx.model_dir / STATUS).exists():
        raise ConfigError(f"model_dir = {ctx.model_dir}: that is a run, and a study needs a folder of its own.")
    results.check_best_file_is_ours(ctx.model_dir)
    check_index_is_ours(ctx.model_dir)
    return ctx.model_dir


def _check_not_all_failed(study: Study) -> None:
    rows = [row for row in study.table if not (study.evolved and row["state"] == "pruned")]
    if rows and all(row["state"] == "failed" for row in rows):
        raise Error(f"Every trial has failed. That in {rows[0]['run_dir']}: {rows[0]['reason']}")


def _describe_size(space: Space, point_count: int, is_grid: bool, rounds: int) -> str:
    if rounds:
        size = f"{rounds} rounds of a population of {point_count:,}"
    else:
        size = f"{'a grid' if is_grid else 'a search'} of {point_count:,} point{'s' if point_count > 1 else ''}"
    for key, unit in zip(AVERAGED_SETTINGS, ("seeds", "folds"), strict=True):
        count = len({str(repeat.get(key)) for repeat in space.repeats})
        if count > 1:
            size += f" x {count} {unit}"
    return size


def _describe_descent(lineage: Lineage, trial: Path) -> str:
    """A table of the values that a trial and its ancestors have trained with."""
    number, index = lineage.find(trial.name)
    ancestry = lineage.ancestry(number)
    rows = [[f"{member.runs[index].step:,}", *map(display.setting, member.values.values())] for member in ancestry]
    return text_table(("from step", *ancestry[0].values), rows, left=0)


def _log_results(study: Study, lineage: Lineage | None, resume_hint: str) -> None:
    log.std.info("\n%s\n", study)

    other_runs = set(find_runs(study.folder, 1)) - {row["run_dir"] for row in study.table}
    if other_runs:
        message = "%d more in the folder had other settings, another start or other code. `dtrain runs %s` lists all."
        log.std.info(message, len(other_runs), study.folder)

    for row in study.table:
        if study.metric and row["state"] == "finished" and row["score"] is None:
            trial = format_settings({key: row[key] for key in study.swept})
            log.std.warning("%s has no finite %s, so its point has no score.", trial, study.metric)

    if best := study.best:
        result = f"{study.metric} {display.number(best['score'])}"
        if lineage:
            log.std.info("The best has trained with these values:\n\n%s\n", _describe_descent(lineage, best["run_dir"]))
            result += f", in {best['run_dir']}"
        elif point := format_settings({key: best[key] for key in study.swept if key not in AVERAGED_SETTINGS}):
            result += f" with {point}"
        log.std.info("Best %s. Its settings are in %s", result, study.folder / BEST_INI)
    elif not study.metric and any(row["state"] == "finished" for row in study.table):
        log.std.warning(
            "No trial has a score, so none is the best. Give the data a valid split, or call trainer.score."
        )

    if study.state == "stopped":
        log.std.info("To resume the study, %s", resume_hint)
    elif not lineage:
        log.std.info("To extend the study, add values or trials and %s", resume_hint)
