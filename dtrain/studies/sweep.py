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
from dtrain.studies.machine import Machine
from dtrain.studies.plan import StudyPlan, label
from dtrain.studies.results import Study
from dtrain.studies.scheduler import Scheduler
from dtrain.studies.search import Search
from dtrain.studies.trial import TrialRunner
from dtrain.studies.workers import WorkerPool
from dtrain.summaries.best_trial import BEST
from dtrain.summaries.table import SEED
from dtrain.trainer import CommandLine, FilePath, given_to
from dtrain.utils.files import writing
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

    With `trials`, Optuna chooses so many points. `jobs` trials run at once. With `prune`, poor ones stop early.
    The same call resumes the study, or joins it from another host. After a signal it raises KeyboardInterrupt.

    After a change of the app's code, the trials are run again. With `keep_trials` the earlier ones still count.
    """
    plan = StudyPlan(*given_to(estimator, config, command_line, settings), space)
    ctx, secrets, trials = plan.config.ctx, list(plan.config.secrets.values()), _count("trials", trials)
    grid = plan.space.grid(trials)
    points, seeds = len(grid) if grid else trials or 0, len(plan.space.seeds)
    machine, root = Machine(ctx, _count("jobs", jobs), points * seeds), _folder(ctx)
    again = "repeat the command" + f" with model_dir = {root}" * (ctx.model_dir is None)
    with Terminal.attached(ctx, launch.rank()), log.hiding(secrets):
        with ExitStack() as stack:
            signals = stack.enter_context(Signals().installed())
            with writing(root):
                claims = stack.enter_context(closing(Claims(root)))
            size = f"{points:,} points" + f" x {seeds} seeds" * (seeds > 1)
            log.std.info("study   %s: %s of %s; %s", root, "a grid" if grid else "a search", size, machine)
            catalog = Catalog(plan, root, versions.register(estimator, root, keep_trials))
            chosen = grid or stack.enter_context(closing(Search(plan, catalog, root, points, claims)))
            if ctx.dashboard and launch.is_chief():
                print(f"page    {stack.enter_context(closing(Dashboard(root.absolute()))).url}", flush=True)
            runner = TrialRunner(estimator, catalog.version.name, secrets, scored=prune or not grid)
            workers = stack.enter_context(closing(WorkerPool[Task](runner, machine.jobs)))
            scheduler = Scheduler(plan, catalog, root, chosen, prune, claims, workers, machine)
            signals.defer(lambda: None)
            try:
                state = scheduler.run(signals)
            except KeyboardInterrupt:
                log.std.info("To resume the study, %s", again)
                raise
        study = results.collect(state, scheduler.trials(), plan.space.keys, root)
        results.write_best(study)
        _announce(study, again)
    return study


def _count(name: str, value: Any) -> int | None:
    if value is not None and not (str(value).isdecimal() and int(value) > 0):
        raise ConfigError(f"{name} = {value}: it should be a whole number of 1 or more.")
    return value and int(value)


def _folder(ctx: Opt) -> Path:
    if ctx.model_dir is None:
        if launch.size() > 1:
            raise ConfigError("The tasks of a launcher share a study through its folder. Give model_dir.")
        return new_folder(ctx.work_dir, ctx.name or "study", ctx.tag)
    if (ctx.model_dir / STATUS).exists():
        raise ConfigError(f"model_dir = {ctx.model_dir}: that is a run, and a study needs a folder of its own.")
    results.refuse_foreign_best(ctx.model_dir)
    return ctx.model_dir


def _announce(study: Study, again: str) -> None:
    if study.table and all(row["state"] == "failed" for row in study.table):
        raise Error(f"Every trial has failed. That in {study.table[0]['run_dir']}: {study.table[0]['reason']}")
    log.std.info("\n%s\n", study)
    if others := set(find_runs(study.folder, 1)) - {row["run_dir"] for row in study.table}:
        message = "%d more in the folder had other settings, another start or other code. `dtrain runs %s` lists all."
        log.std.info(message, len(others), study.folder)
    if study.metric:
        for row in (row for row in study.table if row["state"] == "finished" and row["score"] is None):
            trial = label({key: row[key] for key in study.swept})
            log.std.warning("%s has no finite %s, so its point has no score.", trial, study.metric)
    if best := study.best:
        point = label({key: best[key] for key in study.swept if key != SEED})
        score = f"{study.metric} {display.number(best['score'])}" + f" with {point}" * bool(point)
        log.std.info("Best %s. Its settings are in %s", score, study.folder / BEST)
    how = "resume the study," if study.state == "stopped" else "extend the study, add values or trials and"
    log.std.info("To %s %s", how, again)
