"""`dt.sweep`: a study from its settings to its table."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dtrain import log
from dtrain.cluster import launch
from dtrain.config.opt import Opt
from dtrain.errors import ConfigError, Error
from dtrain.estimator import Estimator
from dtrain.link import display
from dtrain.link.folders import find_runs
from dtrain.link.status import STATUS
from dtrain.reporting.terminal import Terminal
from dtrain.run.signals import Signals
from dtrain.storage.run_dir import new_folder
from dtrain.studies import results, versions
from dtrain.studies.catalog import Catalog
from dtrain.studies.claims import Claims
from dtrain.studies.halving import Task
from dtrain.studies.plan import StudyPlan, format_settings
from dtrain.studies.resources import Resources
from dtrain.studies.results import Study
from dtrain.studies.scheduler import Scheduler
from dtrain.studies.search import Search
from dtrain.studies.trial import TrialRunner
from dtrain.studies.workers import WorkerPool
from dtrain.summaries.best_trial import BEST_INI
from dtrain.summaries.table import SEED
from dtrain.trainer import CommandLine, FilePath, collect_settings
from dtrain.utils.files import explain_write_errors
from dtrain.viz.launch import Dashboard


def sweep(
    estimator: type[Estimator],
    space: Mapping[str, Any] | None = None,
    config: FilePath | Sequence[FilePath] | None = None,
    *,
    trials: int | None = None,
    jobs: int | None = None,
    prune: bool = False,
    keep_trials: bool = False,
    command_line: CommandLine | None = None,
    **settings: Any,
) -> Study:
    """Train a trial for each point of `space` and each seed, in folders under `model_dir`, and rank them.

    `space` gives each swept setting its choices or a range, as in `{"optim": ["SGD", "AdamW"], "lr_initial":
    {"log": [1e-4, 0.1]}}`. By default it is the [sweep] of `config`. The other settings hold for every trial.

    With `trials`, Optuna chooses that many points. `jobs` trials run at once. With `prune`, poor trials stop early.
    The same call resumes the study, or joins it from another host. After a signal it raises KeyboardInterrupt.

    After a change of the app's code, the trials are run again. With `keep_trials` the earlier ones still count.
    """
    plan = StudyPlan(*collect_settings(estimator, config, command_line, settings), space)
    ctx = plan.config.ctx
    secrets = list(plan.config.secrets.values())
    trials = _parse_count("trials", trials)
    grid = plan.space.grid(trials)
    point_count = len(grid) if grid else (trials or 0)
    seed_count = len(plan.space.seeds)
    resources = Resources(ctx, _parse_count("jobs", jobs), point_count * seed_count)
    root = _study_folder(ctx)
    resume_hint = "repeat the command"
    if ctx.model_dir is None:
        resume_hint += f" with model_dir = {root}"

    with Terminal.attached(ctx, launch.rank()), log.masking_secrets(secrets):
        with ExitStack() as stack:
            signals = stack.enter_context(Signals().installed())
            with explain_write_errors(root):
                claims = stack.enter_context(closing(Claims(root)))
            _log_start(root, bool(grid), point_count, seed_count, resources)
            catalog = Catalog(plan, root, versions.register(estimator, root, keep_trials))
            points = grid or stack.enter_context(closing(Search(plan, catalog, root, point_count, claims)))
            if ctx.dashboard and launch.is_chief():
                dashboard = stack.enter_context(closing(Dashboard(root.absolute())))
                print(f"page    {dashboard.url}", flush=True)
            runner = TrialRunner(estimator, catalog.version.name, secrets, needs_scores=prune or not grid)
            workers = stack.enter_context(closing(WorkerPool[Task](runner, resources.jobs)))
            scheduler = Scheduler(plan, catalog, root, points, prune, claims, workers, resources)
            signals.defer(lambda: None)  # the scheduler polls for signals
            try:
                state = scheduler.run(signals)
            except KeyboardInterrupt:
                log.std.info("To resume the study, %s", resume_hint)
                raise
        study = results.collect(state, scheduler.trials_by_point(), plan.space.keys, root)
        results.write_best_file(study)
        _check_not_all_failed(study)
        _log_results(study, resume_hint)
    return study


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
    if (ctx.model_dir / STATUS).exists():
        raise ConfigError(f"model_dir = {ctx.model_dir}: that is a run, and a study needs a folder of its own.")
    results.check_best_file_is_ours(ctx.model_dir)
    return ctx.model_dir


def _check_not_all_failed(study: Study) -> None:
    if study.table and all(row["state"] == "failed" for row in study.table):
        raise Error(f"Every trial has failed. That in {study.table[0]['run_dir']}: {study.table[0]['reason']}")


def _log_start(root: Path, is_grid: bool, point_count: int, seed_count: int, resources: Resources) -> None:
    size = f"{point_count:,} points"
    if seed_count > 1:
        size += f" x {seed_count} seeds"
    log.std.info("study   %s: %s of %s; %s", root, "a grid" if is_grid else "a search", size, resources)


def _log_results(study: Study, resume_hint: str) -> None:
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
        if point := format_settings({key: best[key] for key in study.swept if key != SEED}):
            result += f" with {point}"
        log.std.info("Best %s. Its settings are in %s", result, study.folder / BEST_INI)
    elif not study.metric and any(row["state"] == "finished" for row in study.table):
        log.std.warning(
            "No trial has a score, so none is the best. Give the data a valid split, or call trainer.score."
        )

    next_step = "resume the study," if study.state == "stopped" else "extend the study, add values or trials and"
    log.std.info("To %s %s", next_step, resume_hint)
