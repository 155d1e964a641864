"""Runs on several ranks that get commands and signals."""

import random
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import dtrain as dt
from dtrain.cluster import distributed
from dtrain.link.client import Client
from support.estimators import Noisy, Plain
from support.hooks import At, Rates, hooked
from support.run_folders import status
from support.waiting import wait_for


def steered(pause=0.0):
    """A client sets the rate, pauses, rolls back and stops."""
    rates, acks, folder = Rates(), [], dt.get_ctx().model_dir

    def steer():
        wait_for(Path(folder, "status.json").exists)
        with Client(folder) as client:
            for words in ("lr 0.02", "profile", "pause", "validate", "scale 0.1", "resume", "save", "rollback", "save"):
                time.sleep(pause * (words == "resume"))
                acks.append(client.send(*words.split()))
            wait_for(lambda: status(folder)["step"] > acks[-1]["s"] and status(folder)["speed"])
            client.send("stop")

    if dt.is_chief():
        threading.Thread(target=steer, daemon=True).start()
    run = dt.train(hooked(Noisy, rates), max_ep=10**6, save_interval=0, validate_ep=0)
    dt.train(Noisy, replay=folder, model_dir=f"{folder}_replayed", max_steps=run.step, save_interval=0, validate_ep=0)
    return {"rates": [rates.seen[step] for step in range(run.step)], "acks": acks}


def long_pause():
    with dt.ctx(cluster_timeout=10):
        return steered(pause=12)


def signalled():
    try:
        dt.train(hooked(Noisy, At(8, lambda _: dt.rank() == 1 and signal.raise_signal(signal.SIGTERM))), max_ep=10**6)
    except KeyboardInterrupt:
        return "interrupted"


def stopped_by_one_rank():
    stop = At(6, lambda trainer: dt.rank() == 1 and trainer.command("stop"))
    return dt.train(hooked(Plain, stop), schedule=[[1, "save"]]).step


def change_then_save_on_one_rank():
    def command(trainer):
        trainer.command("set", "accumulate", 2)
        if dt.rank() == 0:
            trainer.command("save")

    dt.train(hooked(Plain, *(At(step, command) for step in (3, 4, 8, 9))))


def late_change():
    def command(trainer):
        time.sleep(0.2 * dt.is_chief())
        trainer.command("set", "max_steps", 4)

    with mock.patch.object(distributed, "BARRIER_SECONDS", 0):
        return dt.train(hooked(Plain, At(3, command))).step


class Retrying(dt.Hook):
    """Once, it lowers the rate on every rank, and on the chief asks to go back."""

    def __init__(self):
        self.retries = 0

    def post_step(self, trainer):
        if (trainer.phase, trainer.step, self.retries) == ("train", 8, 0):
            self.retries += 1
            trainer.command("scale", 0.5)
            if dt.is_chief():
                trainer.command("rollback", 6)


def rollback_from_one_rank():
    return dt.train(hooked(Plain, Retrying())).step


# The walk's place lies outside its hook, where no rollback puts it back.
WALK = {"draws": random.Random(), "left": 0, "steps": []}


class Walking(dt.Hook):
    """Every rank draws the same commands. A hook's change is made on all; any other command comes on some."""

    def act(self, trainer):
        draw = WALK["draws"]
        for _ in range(min(WALK["left"], draw.choice([0, 0, 0, 0, 0, 0, 0, 1, 2, 4]))):
            WALK["left"] -= 1
            changes = [
                ["set", "accumulate", draw.randint(1, 3)],
                ["set", "max_steps", trainer.step + draw.choice([1, 3, 50, 90])],
                ["set", "max_ep", 100 + draw.randint(0, 9)],
                ["scale", draw.uniform(0.9, 1.1)],
            ]
            others = [["save"], ["validate"], ["stop"], ["rollback"], ["rollback", 10**6], ["pause"], ["resume"]]
            words, outside = draw.choice(draw.choice([changes, others])), draw.random() < 0.4
            ranks = draw.sample(range(dt.size()), draw.randint(1, dt.size()))
            if dt.rank() in ranks or (words in changes and not outside):
                for each in [words, ["resume"]] if words == ["pause"] else [words]:
                    self.send(trainer, each, outside)

    pre_epoch = pre_step = post_epoch = act

    def post_step(self, trainer):
        if trainer.phase == "train":
            ctx, lr = trainer.ctx, trainer.optimizer.param_groups[0]["lr"]
            WALK["steps"].append([trainer.step, lr, ctx.accumulate, ctx.max_steps, ctx.max_ep])
        self.act(trainer)
        if not WALK["left"]:
            trainer.command("stop")

    def send(self, trainer, words, outside):
        if outside:
            (thread := threading.Thread(target=trainer.command, args=words)).start()
            thread.join()
        else:
            trainer.command(*words)


def random_commands(seed=0):
    """What each step of this rank was taken with, and where each start ended."""
    WALK.update(draws=random.Random(seed), left=100, steps=[])
    ends, settings = [], {"samples": 120, "batch_size": 12, "valid_samples": 6, "max_ep": 100}
    while WALK["left"]:
        run = dt.train(hooked(Plain, Walking()), max_steps=500 + len(ends), **settings)
        ends.append([run.state, run.step, run.model[0].weight.sum().item()])
    return {"steps": WALK["steps"], "ends": ends}
