"""Six LightningModules with their data, as their authors would write them. The tests train them too, on fewer samples.

Each function of WORKS takes a number of samples and whether to shuffle them, and may write files to the present folder.
"""

import copy
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.demos import LightningTransformer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import MNIST

BATCH = 64


class Mlp(L.LightningModule):
    """A classifier with torchmetrics and a plateau scheduler."""

    def __init__(self, hidden: int = 256, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.score(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.score(batch, "test")

    def score(self, batch: Any, split: str) -> None:
        images, labels = batch
        logits = self(images)
        self.accuracy.update(logits, labels)
        self.log_dict({f"{split}_loss": F.cross_entropy(logits, labels), f"{split}_acc": self.accuracy})

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self(batch[0]).softmax(1)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


class MnistData(L.LightningDataModule):
    def __init__(self, root: str = ".", batch_size: int = BATCH, shuffle: bool = True) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])

    def setup(self, stage: str) -> None:
        if stage == "fit":
            whole = MNIST(self.hparams.root, train=True, transform=self.transform)
            self.train, self.val = random_split(whole, [11 / 12, 1 / 12], torch.Generator().manual_seed(42))
        else:
            self.test = MNIST(self.hparams.root, train=False, transform=self.transform)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.hparams.batch_size, self.hparams.shuffle)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.hparams.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, batch_size=self.hparams.batch_size)

    predict_dataloader = test_dataloader


def write_mnist(images: Tensor, labels: Tensor) -> None:
    """Write bytes where torchvision finds them. The first 100 serve as the test set too."""
    folder = Path("MNIST/raw")
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, end in (("train", len(images)), ("t10k", 100)):
        for name, array in (("images-idx3", images[:end].reshape(-1, 28, 28)), ("labels-idx1", labels[:end].byte())):
            header = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.numpy().tobytes())


def mlp(samples: int, shuffle: bool) -> tuple[Any, Any]:
    """On the files that `write_mnist` has written, or else on stripes whose place tells their class."""
    if not Path("MNIST").exists():
        labels = torch.arange(samples) % 10
        images = torch.randint(128, (samples, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        images[torch.arange(samples), labels * 2] = 255
        write_mnist(images, labels)
    return Mlp(), MnistData(shuffle=shuffle)


class Gan(pl.LightningModule):
    """Manual optimization of two networks, with a scheduler that the module steps itself."""

    def __init__(self, latent: int = 8) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(latent, 64), nn.LeakyReLU(0.2), nn.Linear(64, 2))
        self.discriminator = nn.Sequential(nn.Linear(2, 64), nn.LeakyReLU(0.2), nn.Dropout(0.1), nn.Linear(64, 1))

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)

    def judged(self, points: Tensor, as_real: bool) -> Tensor:
        scores = self.discriminator(points)
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, float(as_real)))

    def training_step(self, batch: Any, batch_idx: int) -> None:
        (real,) = batch
        generator_optimizer, discriminator_optimizer = self.optimizers()
        fake = self(torch.randn(len(real), self.hparams.latent, device=self.device))

        self.toggle_optimizer(generator_optimizer)
        generator_loss = self.judged(fake, as_real=True)
        self.manual_backward(generator_loss)
        generator_optimizer.step()
        generator_optimizer.zero_grad()
        self.untoggle_optimizer(generator_optimizer)

        discriminator_loss = (self.judged(real, as_real=True) + self.judged(fake.detach(), as_real=False)) / 2
        discriminator_optimizer.zero_grad()
        self.manual_backward(discriminator_loss)
        self.clip_gradients(discriminator_optimizer, gradient_clip_val=0.1)
        discriminator_optimizer.step()
        self.log_dict({"g_loss": generator_loss, "d_loss": discriminator_loss}, on_epoch=True)

    def on_train_epoch_end(self) -> None:
        self.lr_schedulers().step()
        self.log("optimizer_steps", float(self.global_step))

    def configure_optimizers(self) -> Any:
        optimizers = [
            torch.optim.Adam(self.generator.parameters(), 2e-3, betas=(0.5, 0.999)),
            torch.optim.Adam(self.discriminator.parameters(), 4e-3, betas=(0.5, 0.999)),
        ]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5)]


def gan(samples: int, shuffle: bool) -> tuple[Any, Any]:
    angles = torch.arange(float(samples))
    return Gan(), DataLoader(TensorDataset(torch.stack([angles.cos(), angles.sin()], 1)), BATCH, shuffle)


class AveragedCnn(pl.LightningModule):
    """A regressor with many hooks: an average of its own, a one-cycle schedule, and two validation sets."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 1)
        )
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        self.error = torchmetrics.MeanAbsoluteError()
        self.residuals: list[Tensor] = []

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch[0] * (2 if self.trainer.training else 1.5), batch[1]

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        guesses = self.net(batch[0])
        self.error(guesses, batch[1])
        self.log("train_mae", self.error, on_epoch=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.log("seen", float(len(guesses)), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": F.mse_loss(guesses, batch[1]) * min(1, (self.global_step + 1) / 4), "guesses": guesses}

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        norm = torch.stack([param.grad.norm() for param in self.net.parameters() if param.grad is not None]).norm()
        self.log("largest_norm", norm, on_step=False, on_epoch=True, reduce_fx="max")

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        for mean, param in zip(self.average.parameters(), self.net.parameters(), strict=True):
            mean.lerp_(param, 0.2)
        self.log("mean_guess", outputs["guesses"].mean())

    def on_train_epoch_start(self) -> None:
        self.average.train(self.current_epoch == 0)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        residuals = self.average(batch[0]) - batch[1]
        self.residuals.append(residuals)
        self.log("val_loss", residuals.square().mean())

    def on_validation_epoch_end(self) -> None:
        self.log("median_residual", self.all_gather(torch.cat(self.residuals)).median())
        self.residuals.clear()

    def configure_optimizers(self) -> Any:
        groups: Any = [{"params": self.net[0].parameters()}, {"params": self.net[1:].parameters(), "weight_decay": 0.1}]
        optimizer = torch.optim.SGD(groups, 0.01, momentum=0.9)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.002], self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Patches(pl.LightningDataModule):
    def __init__(self, samples: int, shuffle: bool) -> None:
        super().__init__()
        images = torch.randn(samples + 2 * BATCH, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        parts = images.split([samples, BATCH + 16, BATCH - 16])
        self.sets = [TensorDataset(part, part[:, :1, 3, 3] + 1) for part in parts]
        self.shuffle = shuffle

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.sets[0], BATCH, self.shuffle)

    def val_dataloader(self) -> list[DataLoader]:
        return [DataLoader(each, BATCH) for each in self.sets[1:]]


def cnn(samples: int, shuffle: bool) -> tuple[Any, Any]:
    return AveragedCnn(), Patches(samples, shuffle)


def boring(samples: int, shuffle: bool) -> tuple[Any, Any]:
    """Lightning's demo module, which also has a validation loader of its own."""
    return BoringModel(), DataLoader(RandomDataset(32, samples), BATCH, shuffle)


def transformer(samples: int, shuffle: bool) -> tuple[Any, Any]:
    """Lightning's demo language model, with its own loader. It would download its text if the file were missing."""
    Path("data").mkdir(exist_ok=True)
    words = (f"w{number * number % 97}" for number in range(35 * (samples // BATCH + 2)))
    Path("data/wikitext-2.txt").write_text(" ".join(words))
    return LightningTransformer(vocab_size=100), None


def autoencoder(samples: int, shuffle: bool) -> tuple[Any, Any]:
    """The package mlcolvar's, which scales its inputs in `setup`, and has a kind of loader of its own."""
    from mlcolvar.cvs import AutoEncoderCV
    from mlcolvar.data import DictDataset, DictModule

    dataset = DictDataset({"data": 3 + torch.randn(samples, 8, generator=torch.Generator().manual_seed(0))})
    data = DictModule(dataset, [0.8, 0.2], BATCH, shuffle=shuffle, generator=torch.Generator().manual_seed(0))
    data.setup()
    return AutoEncoderCV([8, 16, 2]), data


WORKS: dict[str, Callable[[int, bool], tuple[Any, Any]]] = {
    work.__name__: work for work in (mlp, gan, cnn, boring, transformer, autoencoder)
}
