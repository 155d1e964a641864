"""Small colour images: python apps/cifar10.py -c configs/cifar10_cpu.ini"""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

import dtrain as dt


def normed_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """A basic block. Where the shape changes, its shortcut subsamples and adds channels of zeros."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(normed_conv(inputs, outputs, stride), nn.ReLU(), normed_conv(outputs, outputs))
        self.stride = stride
        self.added = outputs - inputs  # channels

    def forward(self, x: Tensor) -> Tensor:
        same = self.stride == 1 and not self.added
        shortcut = x if same else F.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.added))
        return F.relu(self.body(x) + shortcut)


class ResNet(nn.Sequential):
    """The CIFAR network of He et al. (2015). Three stages of 3 blocks make ResNet-20, and of 9 ResNet-56."""

    def __init__(self, widths: list[int], blocks: int, classes: int) -> None:
        channels = widths[0]
        super().__init__(normed_conv(3, channels), nn.ReLU())
        for stage, width in enumerate(widths):
            for block in range(blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                self.append(Residual(channels, width, stride))
                channels = width
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)])


class Times(nn.Module):
    """Multiplies its input by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class GlobalMaxPool(nn.Module):
    """A stand-in for nn.AdaptiveMaxPool2d(1), which has no deterministic backward pass on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, x.shape[2:])


class Whiten(nn.Module):
    """Turns each 2 by 2 patch into 12 nearly uncorrelated numbers of unit variance, and their negatives.

    In photographs, sums and differences of neighbours and of colours are close to the principal components.
    """

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        pairs = torch.tensor([[1.0, 1], [1, -1]])
        colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])
        filters = torch.einsum("ac,by,dx->abdcyx", colours, pairs, pairs).reshape(12, 3, 2, 2)
        self.register_buffer("filters", torch.cat([filters, -filters]))
        # The faintest components are mostly noise, which eps keeps from being raised to the level of the rest.
        self.norm = nn.BatchNorm2d(24, eps=0.01, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(F.conv2d(x, self.filters))


class QuickNet(nn.Sequential):
    """A network that learns in a few epochs, with ideas from Keller Jordan's airbench.

    It has whitened input, convolutions that start as the identity, and norms with no gain and a quick bias.
    """

    def __init__(self, widths: list[int], mirror: bool, classes: int) -> None:
        super().__init__(Whiten(), nn.GELU())
        self.mirror = mirror
        for inputs, width in pairwise([24, *widths]):
            self.extend([self.conv(inputs, width), nn.MaxPool2d(2), self.norm(width), nn.GELU()])
            self.extend([self.conv(width, width), self.norm(width), nn.GELU()])
        self.extend([GlobalMaxPool(), nn.Flatten(), nn.Linear(widths[-1], classes, bias=False), Times(1 / 9)])

    def forward(self, x: Tensor) -> Tensor:
        if self.mirror and not self.training:
            return (super().forward(x) + super().forward(x.flip(3))) / 2
        return super().forward(x)

    @staticmethod
    def conv(inputs: int, outputs: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        nn.init.dirac_(conv.weight[:inputs])
        return conv

    @staticmethod
    def norm(channels: int) -> nn.Module:
        norm = nn.BatchNorm2d(channels, momentum=0.4)
        norm.weight.requires_grad = False
        return register_parametrization(norm, "bias", Times(8))  # under SGD, 64 times the learning rate


class Cifar10Estimator(dt.ClassEstimator):
    class Settings(dt.Settings):
        model_name: Literal["resnet", "quick"] = "resnet"
        widths: list[int] = dt.setting([16, 32, 64], "The channels of each stage.", min_length=1, max_length=4)
        blocks: int = dt.setting(3, "resnet: blocks in each stage.", ge=1)
        crop: int = dt.setting(4, "The most pixels that an image is shifted by.", ge=0, lt=32)
        cutout: int = dt.setting(0, "The side of a square that is blanked.", ge=0)
        mixup: float = dt.setting(0.0, "Mixup's alpha; 0 for none.", ge=0)
        mirror: bool = dt.setting(False, "quick: evaluate each image together with its mirror image.")

    def build_data(self) -> dt.data.Data:
        ctx = self.ctx
        steps: list[dt.data.Augment] = [dt.data.Flip()]
        if ctx.crop:
            steps.append(dt.data.Crop(ctx.crop))
        if ctx.cutout:
            steps.append(dt.data.Cutout(ctx.cutout))
        if ctx.mixup:
            steps.append(dt.data.Mixup(10, ctx.mixup))
        return dt.data.Cifar10(augment=steps)

    def build_model(self) -> nn.Module:
        if self.ctx.model_name == "resnet":
            return ResNet(self.ctx.widths, self.ctx.blocks, 10)
        return QuickNet(self.ctx.widths, self.ctx.mirror, 10)


if __name__ == "__main__":
    dt.main(Cifar10Estimator)
