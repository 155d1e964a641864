import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from support.digit_images import digits, write_folders
from torchvision import transforms

import dtrain as dt
from dtrain.data import ImageNet
from dtrain.data.sets.images import load_image, walk

pytestmark = pytest.mark.quick

COLOUR = {"shape": [3, 8, 8]}


def photo(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def listed(split):
    return [split.dataset[row] for row in range(split.num_total)]


def test_image_files_are_sorted_and_without_strays(tmp_path):
    wanted = ["a/deep/1.JPEG", "a/z.png", "a-b/1.Tif", "b.jpg", "link/1.JPEG"]
    for name in [*wanted[-2::-1], "a/._z.png", "a/Thumbs.db", "a/notes.txt", ".ipynb_checkpoints/1.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to(tmp_path / "a/deep")
    (tmp_path / "folder.png").mkdir()
    assert list(walk(tmp_path)) == [str(tmp_path / name) for name in wanted]


def palette(**info):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.jpg", Image.new("L", (8, 8), 90), [90, 90, 90]),
        ("bits.png", Image.new("1", (8, 8), 1), [255, 255, 255]),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (55, 155, 205, 0)), [200, 100, 50]),
        ("opaque.png", Image.new("RGBA", (8, 8), (200, 100, 50, 255)), [200, 100, 50]),
        ("faint.png", Image.new("RGBA", (8, 8), (0, 255, 0, 51)), [204, 255, 204]),
        ("clear.png", Image.new("LA", (8, 8), (0, 0)), [255, 255, 255]),
        ("palette.gif", palette(), [200, 100, 50]),
        ("clear_palette.png", palette(transparency=1), [255, 255, 255]),
        ("deep.png", Image.new("I;16", (8, 8), 90 * 257), [90, 90, 90]),
        ("deep.tif", Image.new("I;16B", (8, 8), 90 * 257), [90, 90, 90]),
        ("deep.pgm", Image.new("I;16", (8, 8), 90 * 257), [90, 90, 90]),
        ("float.tif", Image.new("F", (8, 8), 90 / 255), [90, 90, 90]),
    ],
)
def test_every_mode_reads_as_a_viewer_shows_it(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    expected = torch.tensor(colour, dtype=torch.uint8).view(3, 1, 1).expand(3, 8, 8)
    torch.testing.assert_close(load_image(tmp_path / name, COLOUR), expected, rtol=0, atol=1)


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(8, 12).save(tmp_path / "upright.png")
    photo(8, 12).rotate(90, expand=True).save(tmp_path / "sideways.png", exif=exif)
    assert torch.equal(*(load_image(tmp_path / name, COLOUR) for name in ("upright.png", "sideways.png")))


@pytest.mark.parametrize("size", [(50, 37), (37, 51), (9, 9), (18, 18)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_evaluation_is_torchvisions(tmp_path, size, interpolation):
    photo(*size).save(path := tmp_path / "a.png")
    resize = transforms.Resize(18, transforms.InterpolationMode(interpolation))
    expected = transforms.Compose([resize, transforms.CenterCrop(15), transforms.PILToTensor()])(photo(*size))
    assert torch.equal(load_image(path, {"shape": [3, 15, 15], "resize": 18, "interpolation": interpolation}), expected)


def test_an_image_is_fitted_to_any_shape(tmp_path):
    digit = digits()[0][0]
    Image.fromarray(digit).convert("RGB").save(tmp_path / "a.png")
    assert np.array_equal(load_image(tmp_path / "a.png", {"shape": [1, 32, 32]}), digit[None])
    assert np.array_equal(load_image(tmp_path / "a.png", {"shape": [1, 20, 32]}), digit[None, 6:26])
    Image.fromarray(digit.repeat(30, 0).repeat(30, 1)).save(tmp_path / "large.jpg")
    assert np.abs(load_image(tmp_path / "large.jpg", {"shape": [1, 32, 32]}).int().numpy() - digit).mean() < 8


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("keep", [0, 200])
def test_a_broken_image_is_named(tmp_path, workers, keep):
    path = write_folders(tmp_path, {0: 2, 1: 2}) / "digit1/1.png"
    photo(40, 40).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    data = ImageNet(tmp_path, 16, hold_out=0, num_workers=workers)
    with pytest.raises(dt.ConfigError, match=f"{path} cannot be read as an image"):
        list(data.train)
    data.close()


@pytest.mark.parametrize("name", ["val", "valid", "Validation"])
def test_validation_shares_the_class_list_even_if_it_lacks_a_class(tmp_path, name):
    write_folders(tmp_path / "train", {0: 2, 1: 2, 2: 2})
    write_folders(tmp_path / name, {2: 1})
    (tmp_path / "train/__MACOSX").mkdir()
    (tmp_path / "train/stray.png").touch()
    data = ImageNet(tmp_path, 14)
    assert data.classes == ["digit0", "digit1", "digit2"]
    assert [label for _, label in listed(data.train)] == [0, 0, 1, 1, 2, 2]
    ((images, labels),) = data.valid
    assert labels.tolist() == [2]
    stored = json.loads(json.dumps(data.about))
    again = load_image(tmp_path / name / "digit2/0.png", stored)
    assert torch.equal(dt.data.Normalize(stored["mean"], stored["std"])(again[None]), images)


def test_the_hold_out_is_stratified_and_the_same_wherever_the_folder_is(tmp_path):
    folder = write_folders(tmp_path / "a", {0: 30, 1: 10, 2: 2, 3: 1})
    data = ImageNet(folder, hold_out=0.2)
    train, valid = listed(data.train), listed(data.valid)
    assert [label for _, label in valid] == [0] * 6 + [1] * 2 + [2]
    assert sorted(path for path, _ in train + valid) == sorted(walk(folder))
    (tmp_path / "b").mkdir()
    moved = folder.rename(tmp_path / "b/train")
    with dt.ctx(random_seed=5):
        again = listed(ImageNet(tmp_path / "b", hold_out=0.2).valid)
    assert again == [(path.replace(str(folder), str(moved)), label) for path, label in valid]
    assert ImageNet(moved, hold_out=0).valid is None


def test_crops_change_with_the_epoch_but_not_with_batch_size_or_workers(tmp_path):
    write_folders(tmp_path, {3: 6, 7: 6})

    def read(epoch=0, **sizes):
        data = ImageNet(tmp_path, 16, **sizes)
        data.train.shuffle = False
        images = torch.cat([batch.passes[0][0][0] for batch in data.train.read(epoch)])
        data.close()
        return images

    assert torch.equal(read(batch_size=3, num_workers=2), read(batch_size=10))
    assert not (read(epoch=1) == read()).flatten(1).all(1).any()


def test_workers_can_be_spawned_as_on_macos(tmp_path):
    data = ImageNet(write_folders(tmp_path, {0: 2, 1: 2}), 16)
    for split in (data.train, data.valid):
        dataset, transform = pickle.loads(pickle.dumps((split.dataset, split.pipeline.transform)))
        assert transform(dataset[0][0]).shape == (3, 16, 16)


def test_a_transform_replaces_the_crop_and_flip(tmp_path):
    write_folders(tmp_path, {0: 2, 1: 2})
    red = ImageNet(tmp_path, 8, mean=[0] * 3, std=[1] * 3, transform=lambda image: Image.new("RGB", (8, 8), "red"))
    assert next(iter(red.train))[0].mean((0, 2, 3)).tolist() == [1, 0, 0]
    with pytest.raises(dt.ConfigError, match="Leave out ToTensor"):
        list(ImageNet(tmp_path, 32, transform=transforms.ToTensor()).train)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ({}, {"data_dir": None}, "data_dir is not set"),
        ({}, {"data_dir": "absent"}, "absent cannot be listed"),
        ({".": [0, 1]}, {"data_dir": "digit0"}, "digit0 has no class folders"),
        ({"set": [0, 1]}, {}, "only the class set"),
        ({"training": [0, 1], "val": [0, 1]}, {}, "has val/ but no train/"),
        ({"train": [0, 1], "val": [1, 2]}, {}, "val/digit2 is not a class of"),
        ({".": [0, 1]}, {"resize": 100}, "resize = 100.*224 or more"),
        ({".": [0, 1]}, {"hold_out": 10}, "hold_out = 10"),
    ],
)
def test_mistakes_are_named(tmp_path, layout, options, message):
    for name, classes in layout.items():
        write_folders(tmp_path / name, dict.fromkeys(classes, 1))
    with pytest.raises(dt.ConfigError, match=message):
        ImageNet(**{"data_dir": tmp_path} | options)
