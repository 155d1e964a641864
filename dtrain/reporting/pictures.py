"""Images for the dashboard."""

import base64
import io
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.errors import ConfigError

MAX_SIDE = 512  # pixels. Larger grids are scaled down, since each stays in the journal.


def image_grid(images: Tensor, side: int = MAX_SIDE) -> str:
    """Tile images with values from 0 to 1 into a square of at most `side` pixels, and return it as a base64 PNG."""
    from PIL import Image

    images = images.detach()[None] if images.ndim == 3 else images.detach()
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.numel():
        raise ConfigError(f"Images have the shape [count, 1 or 3, height, width], not {list(images.shape)}.")
    columns = math.ceil(math.sqrt(len(images)))
    pixels = images if images.dtype == torch.uint8 else (images.float().nan_to_num().clamp(0, 1) * 255).round().byte()
    # A gap of one pixel follows each image, and blank images fill the last row.
    tiles = F.pad(pixels.cpu(), (0, 1, 0, 1, 0, 0, 0, -len(images) % columns))
    # From [rows, columns, channels, height, width] to [rows * height, columns * width, channels].
    grid = tiles.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).squeeze(2)
    picture = Image.fromarray(grid.numpy())
    picture.thumbnail((side, side))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
