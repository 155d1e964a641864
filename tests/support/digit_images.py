"""Real handwritten digits, written in the layouts that image data sets come in."""

from functools import cache

import numpy as np
from PIL import Image

from dtrain.data.sets import cifar, mnist


@cache
def digits():
    """Grey images of 32 by 32, and their labels."""
    with np.load(mnist.SAMPLE_FILE) as sample:
        images, labels = (sample[name] for name in list(mnist.FILES)[:2])
    return np.pad(images, [(0, 0), (2, 2), (2, 2)]), labels


def write_cifar(folder, per_file):
    """Returns the images and labels of all six files. The channels differ, so that their order shows."""
    grey, labels = (array[: 6 * per_file] for array in digits())
    images = np.stack([grey, grey // 2, 255 - grey], 1)
    records = np.hstack([labels[:, None].astype(np.uint8), images.reshape(len(images), -1)])
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in zip(cifar.FILES, np.split(records, 6), strict=True):
        part.tofile(folder / name)
    return images, labels


def write_folders(folder, counts, skip=0):
    """So many images of each digit, each in a folder named for it."""
    images, labels = digits()
    for digit, count in counts.items():
        (folder / f"digit{digit}").mkdir(parents=True)
        for number, image in enumerate(images[labels == digit][skip : skip + count]):
            Image.fromarray(image).save(folder / f"digit{digit}" / f"{number}.png")
    return folder
