"""Works on generated data: a deep, narrow network on a table, and five models that `compile` was not tuned for.

With "-large" after its name, one of the five has about ten times the work in a step.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NARROW_BLOCKS, NARROW_WIDTH = 4, 64
BATCH = 64


def narrow() -> nn.Module:
    width = NARROW_WIDTH
    blocks = ((nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(NARROW_BLOCKS))
    return nn.Sequential(nn.Linear(16, width), *(layer for block in blocks for layer in block), nn.Linear(width, 10))


class Factors(nn.Module):
    """Matrix factorisation, whose time is in its tables."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.users, self.items = (nn.Embedding(2000 * scale**2, 32) for _ in range(2))
        self.head = nn.Linear(32, 10)

    def forward(self, pairs: Tensor) -> Tensor:
        return self.head(self.users(pairs[:, 0]) * self.items(pairs[:, 1]))


class Recurrent(nn.Module):
    def __init__(self, scale: int) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(8, 48 * scale), nn.Linear(48 * scale, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = None
        for values in x.unbind(1):
            state = self.cell(values, state)
        return self.head(state)


class UNet(nn.Module):
    def __init__(self, scale: int) -> None:
        super().__init__()
        width = 8 * scale
        self.down, self.middle, self.up = (
            nn.Sequential(nn.Conv2d(before, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU())
            for before in (3, width, 2 * width)
        )
        self.head = nn.Conv2d(width, 10, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        coarse = F.interpolate(self.middle(F.avg_pool2d(skip, 2)), scale_factor=2, mode="bilinear")
        return self.head(self.up(torch.cat([skip, coarse], 1)))


class Decoder(nn.Module):
    """Two blocks of causal attention over 32 tokens."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        width = 32 * scale
        self.tokens, self.head = nn.Embedding(100, width), nn.Linear(width, 10)
        self.attention = nn.ModuleList(nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width)) for _ in range(2))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
            for _ in range(2)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        for attention, mlp in zip(self.attention, self.mlps, strict=True):
            query, key, value = attention(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
            x = x + mlp(x)
        return self.head(x).transpose(1, 2)


def signals(scale: int) -> nn.Module:
    width = 16 * scale
    blocks = (
        (nn.Conv1d(before, width, 5, padding=2), nn.BatchNorm1d(width), nn.ReLU(), nn.MaxPool1d(2))
        for before in (4, width, width)
    )
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10))


UNTUNED = {"factors": Factors, "recurrent": Recurrent, "unet": UNet, "decoder": Decoder, "signals": signals}
LARGE_SCALE = 3  # of the widths
_STEPS = {"narrow": 600, "factors": 400, "recurrent": 150, "unet": 50, "decoder": 50, "signals": 100}  # in an epoch


def samples(name: str, scale: int) -> tuple[Tensor, Tensor]:
    """An epoch's inputs, with labels that follow from them."""
    torch.manual_seed(0)
    count = _STEPS[name] // scale * BATCH
    if name in ("factors", "decoder"):
        x = torch.randint(2000 * scale**2, (count, 2)) if name == "factors" else torch.randint(100, (count, 32))
        return x, x[:, 0] % 10 if name == "factors" else x % 10
    x = torch.randn(count, *{"narrow": [16], "recurrent": [12, 8], "unet": [3, 16, 16], "signals": [4, 128]}[name])
    return x, (x[:, 0] > 0).long() if name == "unet" else x.flatten(1)[:, :10].argmax(1)
