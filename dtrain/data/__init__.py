"""Data sets, and the order, loading and augmentation of their samples."""

from dtrain.data.augment import Crop, Cutout, Flip, Mixup
from dtrain.data.data import Data
from dtrain.data.normalize import Normalize
from dtrain.data.rng.draws import Augment, Draws
from dtrain.data.sets.cifar import Cifar10
from dtrain.data.sets.imagenet import ImageNet
from dtrain.data.sets.mnist import Mnist
from dtrain.data.sets.table import Csv
from dtrain.data.sets.text import Text
from dtrain.data.sources import Batches

__all__ = [
    "Augment", "Batches", "Cifar10", "Crop", "Csv", "Cutout", "Data", "Draws", "Flip", "ImageNet", "Mixup", "Mnist",
    "Normalize", "Text",
]  # fmt: skip
