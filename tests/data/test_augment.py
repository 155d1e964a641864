import pytest
import torch
import torch.nn.functional as F

import dtrain as dt
from dtrain.cluster.local import Cluster
from dtrain.data import Crop, Cutout, Data, Draws, Flip, Mixup
from dtrain.data.placement import Placement
from dtrain.data.rng.draws import sample_keys

pytestmark = pytest.mark.quick


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def draws(count, fetch=None, device="cpu"):
    return Draws(sample_keys(torch.arange(count, device=device), 0, 0), fetch)


def epoch_of(data, epoch=0):
    passes = [inputs for batch in data.train.read(epoch) for inputs, _ in batch.passes]
    return [torch.cat(column) for column in zip(*passes, strict=True)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_crop_takes_every_window_of_the_reflected_image(layout):
    images = noise(500, 3, 6, 9).to(memory_format=layout)
    cropped, labels = Crop(2)((images, torch.arange(500)), draws(500))
    padded = F.pad(images, [2] * 4, "reflect")
    windows = [padded[:, :, top : top + 6, left : left + 9] for top in range(5) for left in range(5)]
    matches = torch.stack([(cropped == window).flatten(1).all(1) for window in windows])
    assert (matches.sum(0) == 1).all()
    assert matches.sum(1).min() >= 5
    assert torch.equal(labels, torch.arange(500))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_flip_mirrors_half_to_the_bit(dtype):
    images = (noise(1000, 3, 4, 5).abs() * 40).to(dtype)
    flipped = Flip()(images, draws(1000))
    kept, mirrored = ((flipped == other).flatten(1).all(1) for other in (images, images.flip(3)))
    assert (kept ^ mirrored).all()
    assert 450 < mirrored.sum() < 550


@pytest.mark.parametrize("step", [Crop(3), Flip()])
def test_a_mask_moves_with_its_image(step):
    masks = (noise(50, 8, 8) * 100).long()
    images, moved = step((masks[:, None].float().repeat(1, 3, 1, 1), masks), draws(50))
    assert torch.equal(images[:, 2].long(), moved)
    assert not torch.equal(moved, masks)


def test_cutout_blanks_one_square_around_any_pixel():
    images = noise(2000, 2, 7, 9)
    cut, _ = Cutout(3)((images, torch.arange(2000)), draws(2000))
    holes = F.max_pool2d(torch.eye(63).view(63, 1, 7, 9), 3, 1, 1)
    matches = torch.stack([(cut == images * (1 - hole)).flatten(1).all(1) for hole in holes])
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()


@pytest.mark.parametrize("step", [Crop(2), Flip(), Cutout(3), Mixup(3)])
def test_a_step_leaves_its_input_alone_and_reads_nothing_from_the_device(step):
    batch = noise(9, 3, 6, 6), torch.arange(9) % 3
    step(batch, draws(9, lambda keys: (-batch[0], batch[1])))
    assert torch.equal(batch[0], noise(9, 3, 6, 6))
    empty = tuple(tensor.to("meta") for tensor in batch)  # has no values to read
    assert step(empty, draws(9, lambda keys: empty, "meta"))[0].shape == (9, 3, 6, 6)


def test_mixup_blends_inputs_and_labels_alike():
    labels = torch.arange(300) % 5
    data = Data((F.one_hot(labels).float(), labels), augment=[Mixup(5, 1.0), Mixup(5, 1.0)])
    inputs, soft = epoch_of(data)
    torch.testing.assert_close(inputs, soft)
    torch.testing.assert_close(soft.sum(1), torch.ones(300))
    assert (soft.amax(1) < 0.95).float().mean() > 0.5


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1.0, 8.0])
def test_mixup_weights_follow_the_beta_distribution(alpha):
    count = 20_000
    own, other = ((torch.full((count, 1), float(label)), torch.full((count,), label)) for label in (0, 1))
    shares = Mixup(2, alpha)(own, draws(count, lambda keys: other))[0]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        beta = torch.distributions.Beta(*torch.tensor([alpha, alpha], dtype=torch.float64)).sample((count,))
    limits = torch.tensor([1e-5, 0.01, 0.1, 0.2, 0.3, 0.4, 0.45, 0.5])
    expected = (torch.minimum(beta, 1 - beta)[:, None] <= limits).float().mean(0)
    torch.testing.assert_close((shares <= limits).float().mean(0), expected, rtol=0, atol=0.02)


def test_augmentation_depends_on_seed_and_epoch_but_not_on_batch_size_or_ranks():
    def read(batch_size, ranks=1, seed=0, epoch=0):
        """One batch a rank, if there are several, so that joining them restores the order."""
        parts = []
        for rank in range(ranks):
            data = Data((noise(60, 3, 8, 8), torch.arange(60)), augment=[Flip(), Crop(2), Cutout(3), Mixup(60)])
            data.train.shuffle, cluster = False, Cluster()
            cluster.rank, cluster.size = rank, ranks
            data.connect(Placement(seed, cluster=cluster), batch_size, batch_size)
            parts.append(epoch_of(data, epoch))
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    torch.testing.assert_close(read(7), read(60))
    torch.testing.assert_close(read(60, ranks=7), read(60))
    assert not torch.allclose(read(60, seed=1)[0], read(60)[0])
    assert not torch.allclose(read(60, epoch=1)[0], read(60)[0])


def test_a_dataset_in_loader_workers_is_augmented_as_tensors_are():
    images, steps = noise(20, 3, 8, 8), [Flip(), Crop(2), Cutout(3)]
    held = Data((images, torch.arange(20)), augment=steps, batch_size=20)
    loaded = Data(list(zip(images, range(20), strict=True)), augment=steps, batch_size=6, num_workers=2)
    try:
        torch.testing.assert_close(epoch_of(loaded), epoch_of(held), rtol=0, atol=0)
    finally:
        loaded.close()


@pytest.mark.parametrize(
    ("make", "inputs", "message"),
    [
        (lambda: Crop(8), noise(4, 3, 8, 8), r"Crop\(padding=8\).*0 to 7"),
        (Flip, noise(4, 8, 8), r"channels.*not \[4, 8, 8\]"),
        (lambda: Cutout(-1), noise(4, 3, 8, 8), "size=-1"),
        (lambda: Mixup(4, 0), noise(4, 3), "alpha above 0"),
        (lambda: Mixup(4), noise(4, 3).byte(), "uint8.*Normalize"),
    ],
)
def test_mistakes_are_named(make, inputs, message):
    with pytest.raises(dt.ConfigError, match=message):
        epoch_of(Data((inputs, torch.arange(4)), augment=make()))
