"""A seeded random walk over bad rates, corrections, rollbacks, undos, restarts and kills. As a program: SEED MOVES.

Every rank makes the same draws. The chief checks the folder after each move.
"""

import random
import sys
from contextlib import suppress
from pathlib import Path

from support.estimators import Plain
from support.hooks import At, by_hand, hooked, stop_at
from support.run_folders import events

import dtrain as dt
from dtrain.link.messages import Command
from dtrain.storage import checkpoints, history, offline
from dtrain.storage.changes import USER, ChangeLog

KEEP = 2
BOUND = 2 * (KEEP + 51)  # as docs/checkpoints.md states it
RUN = Path("run")


class Killed(BaseException):
    """Like a kill, it lets nothing more be saved."""


def kill(trainer):
    raise Killed


def check():
    """Returns the number of checkpoints."""
    tree = checkpoints.read_tree(RUN)
    on_disk = list(RUN.glob("checkpoints/step-*"))
    assert len(on_disk) <= BOUND

    champion = min(tree.infos, key=lambda info: info.valid.get("loss", float("inf")))
    saved = checkpoints.read(RUN / "checkpoints" / champion.name)["state"]["scores"]
    best = min(float(message["loss"]) for message in events(RUN, "tm"))
    assert (saved["valid_step"], saved["valid"]["loss"]) == (champion.step, best)

    # By the history alone: a change is unrecovered if no validation since has been as good as the one before it.
    rows = {row["s"]: float(row["valid"]["loss"]) for row in history.surviving(RUN, ("row",))}
    changes = sorted(
        {c.step for c in ChangeLog(RUN).surviving.values() if c.by == USER and c.step <= tree.latest().step}
    )
    made = {ack["s"]: ack["ts"] for ack in reversed(events(RUN, "ack")) if ack["a"] in ("set", "reset")}
    unrecovered = []
    for step in changes:
        before = [loss for at, loss in rows.items() if at <= step][-1]
        since = (m for m in events(RUN, "tm") if m["s"] > step and m["ts"] >= made[step])
        unrecovered += [step] * (not any(float(message["loss"]) <= before for message in since))
    restarts = {c.step for c in ChangeLog(RUN).surviving.values()} | {
        m["s"] for m in history.surviving(RUN, ("start",)) if m["changed"]
    }
    along = {info.step: info for info in tree.along()}
    for step in unrecovered if len(restarts) <= 5 else unrecovered[:1]:
        checkpoints.read(RUN / "checkpoints" / along[step].name)
    return len(on_disk)


def walk(seed, moves):
    rng, cluster = random.Random(seed), dt.Trainer(Plain).cluster
    settings = {"model_dir": RUN, "max_ep": 10**4, "keep": KEEP, "best_metric": "loss"}
    dt.train(hooked(Plain, stop_at(12)), **settings)
    most = 0
    for _ in range(moves):
        step, labels = cluster.from_chief(
            lambda: (checkpoints.read_tree(RUN).latest().step, [row["label"] for row in offline.listing(RUN)[1]])
        )
        undo = cluster.from_chief(lambda: [ack["undo"] for ack in events(RUN, "ack") if ack.get("undo") in labels])  # noqa: B023
        words = rng.choice(["lr 30", "lr 1e25", "reset", "lr 0.03", "rollback", f"rollback {rng.choice(labels)}"])
        words = f"rollback {undo[-1]}" if undo and rng.random() < 0.2 else words
        move, at, end = (
            rng.choice(["steer", "steer", "offline", "restart", "kill"]),
            rng.randint(1, 5),
            rng.randint(6, 20),
        )
        if move == "offline" and words.startswith("rollback"):
            cluster.from_chief(lambda: offline.rollback(RUN, Command.from_words(words.split())))  # noqa: B023
        else:
            changed = rng.choice([{"lr_initial": rng.choice([0.02, 0.04, 20])}, {"label_smoothing": rng.random() / 10}])
            ending = At(step + end, kill) if move == "kill" else stop_at(step + end)
            steering = by_hand(step + at, words, *["stop"] * words.startswith("rollback"))
            with suppress(Killed):
                dt.train(hooked(Plain, steering, ending), **settings, **(changed if move == "restart" else {}))
        most = max(most, cluster.from_chief(check))
    return most


if __name__ == "__main__":
    print(f"At most {walk(*map(int, sys.argv[1:]))} checkpoints.")
