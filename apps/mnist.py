"""Handwritten digits: python apps/mnist.py -c configs/mnist.ini"""

from typing import Literal

from torch import nn

import dtrain as dt


class LeNet(nn.Sequential):
    def __init__(self, hidden: int = 500) -> None:
        super().__init__(
            *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(800, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
        )


class MLP(nn.Sequential):
    def __init__(self, hidden: int = 256) -> None:
        super().__init__(nn.Flatten(), nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10))


class Strided(nn.Sequential):
    def __init__(self, hidden: int = 128) -> None:
        super().__init__(
            *(nn.Conv2d(1, 16, 5, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(576, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, 10)),
        )


class MnistEstimator(dt.ClassEstimator):
    class Settings(dt.Settings):  # the app's own settings; each gets a flag and an ini key
        model_name: Literal["lenet", "mlp", "strided"] = "lenet"
        hidden: int | None = dt.setting(None, "The width of the last hidden layer (default: the model's).", ge=1)

    def build_data(self) -> dt.data.Data:
        return dt.data.Mnist()  # dataset, data_dir and batch_size come from the context

    def build_model(self) -> nn.Module:
        model = {"lenet": LeNet, "mlp": MLP, "strided": Strided}[self.ctx.model_name]
        return model(self.ctx.hidden) if self.ctx.hidden else model()


if __name__ == "__main__":
    dt.main(MnistEstimator)
