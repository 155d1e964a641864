"""Each contender trains an OwnWork for ever, with no validation, and calls `turn(loss)` between epochs."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import dtrain as dt
from benchmarks.contenders import FOREVER, Turn, TurnHook, sgd
from benchmarks.own_works import WORKS, OwnWork
from benchmarks.works import DEVICE, RATE
from dtrain.utils import nests


def dtrain(work: OwnWork, turn: Turn, name: str) -> None:
    class Own(dt.Estimator):
        def build_data(self) -> dt.data.Data:
            return work.data[name]() if name in work.data else dt.data.Data(work.loader)

        def build_model(self) -> nn.Module:
            return work.model()

        def build_hooks(self) -> list[dt.Hook]:
            return [TurnHook(turn)]

        def build_criterion(self) -> Any:
            return work.criterion

        def step(self, batch: Any) -> Any:
            return (work.step or work.loss)(self.model, batch)

    os.environ["XDG_CACHE_HOME"] = str(Path.cwd())
    settings: dict[str, Any] = {"lr_initial": RATE, "max_ep": FOREVER}
    dt.train(Own, **settings | work.settings)


def plain(work: OwnWork, turn: Turn) -> None:
    model, loss = work.model().to(DEVICE), torch.zeros(())
    optimizer = sgd(model, tuned=False)
    while True:
        turn(loss.item())
        for batch in work.loader:
            optimizer.zero_grad()
            loss = work.loss(model, batch if DEVICE.type == "cpu" else nests.to_device(batch, DEVICE))
            loss.backward()
            optimizer.step()


def lightning(work: OwnWork, turn: Turn) -> None:
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: Any, index: int) -> Tensor:
            self.log("loss", loss := work.loss(self.model, batch))
            return loss

        def on_train_epoch_start(self) -> None:
            turn(float(self.trainer.callback_metrics.get("loss", 0)))

        def configure_optimizers(self) -> Any:
            return sgd(self, tuned=False)

    L.Trainer(max_epochs=FOREVER, devices=1).fit(Module(), work.loader)


def run(name: str, work_name: str, folders: dict[str, str], size: float, turn: Turn) -> None:
    torch.manual_seed(0)
    work = WORKS[work_name][0](folders, size)
    if name.startswith("dtrain"):
        dtrain(work, turn, name)
    else:
        {"plain": plain, "lightning": lightning}[name](work, turn)
