"""Tiny LightningModules, for tests to subclass."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(samples=37):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(samples))
    return DataLoader(TensorDataset(x, x[:, :2].sin()), 8)


class Tiny(L.LightningModule):
    def __init__(self, hidden: int = 6, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.body, self.head = nn.Linear(4, hidden), nn.Linear(hidden, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def sgd(self, part=None):
        return torch.optim.SGD((part or self).parameters(), self.hparams.lr, momentum=0.5)

    def configure_optimizers(self):
        return self.sgd()


class Manual(Tiny):
    """Two backward passes through one graph, and gradients that add up over two batches for one of its optimizers."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        body, head = self.optimizers()
        output = self(batch[0])
        self.manual_backward(F.mse_loss(output, batch[1]), retain_graph=True)
        self.manual_backward(0.1 * output.abs().mean())
        for optimizer in [body, head] if batch_idx % 2 or self.trainer.is_last_batch else [body]:
            optimizer.step()
            optimizer.zero_grad()
        self.log("largest", output.max(), on_step=False, on_epoch=True, reduce_fx="max")

    def on_train_epoch_end(self):
        self.lr_schedulers().step(self.trainer.callback_metrics["val_loss"])

    def configure_optimizers(self):
        body = self.sgd(self.body)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(body, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": body, "lr_scheduler": plateau}, {"optimizer": self.sgd(self.head)}
