"""The benchmark models again, layer for layer, in Keras."""

from typing import Any

import keras
from keras import layers

from benchmarks.generated_works import NARROW_BLOCKS, NARROW_WIDTH
from benchmarks.works import Work


def build(work: Work) -> Any:
    x = inputs = keras.Input(tuple(work.train[0].movedim(1, -1).shape[1:]))
    if work.name == "cifar10":
        x = layers.RandomFlip("horizontal")(layers.RandomCrop(32, 32)(layers.ZeroPadding2D(4)(x)))
        x = layers.GlobalAveragePooling2D()(_resnet(x))
    elif work.name == "narrow":
        x = layers.Dense(NARROW_WIDTH)(x)
        for _ in range(NARROW_BLOCKS):
            x = layers.Dropout(0.1)(layers.Dense(NARROW_WIDTH, "gelu")(layers.LayerNormalization(epsilon=1e-5)(x)))
    elif work.name == "lenet":
        for channels in (20, 50):
            x = layers.MaxPooling2D(2)(layers.Conv2D(channels, 5, activation="relu")(x))
        x = layers.Dense(500, activation="relu")(layers.Flatten()(x))
    else:
        x = layers.Dense(256, activation="relu")(layers.Flatten()(x))
    return keras.Model(inputs, layers.Dense(10)(x))


def _normed_conv(x: Any, channels: int, stride: int = 1) -> Any:
    conv = layers.Conv2D(channels, 3, stride, "same", use_bias=False, kernel_initializer="he_normal")
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(conv(x))


def _resnet(x: Any) -> Any:
    x = layers.ReLU()(_normed_conv(x, 16))
    for channels, stride in ((16, 1), (32, 2), (64, 2)):
        body = _normed_conv(layers.ReLU()(_normed_conv(x, channels, stride)), channels)
        if stride > 1:
            x = keras.ops.pad(x[:, ::2, ::2], ((0, 0), (0, 0), (0, 0), (0, channels // 2)))
        x = layers.ReLU()(body + x)
    return x
