"""Data sets, and the order, loading and augmentation of their samples."""

from dtrain.data.augment import Crop, Cutout, Flip, Mixup
from dtrain.data.cifar import Cifar10
from dtrain.data.data import Data
from dtrain.data.draws import Augment, Draws
from dtrain.data.imagenet import ImageNet
from dtrain.data.mnist import Mnist
from dtrain.data.normalize import Normalize
from dtrain.data.table import Csv

__all__ = [
    "Augment", "Cifar10", "Crop", "Csv", "Cutout", "Data", "Draws", "Flip", "ImageNet", "Mixup", "Mnist", "Normalize",
]  # fmt: skip
