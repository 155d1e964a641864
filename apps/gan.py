"""WGAN-GP on digits: python apps/gan.py -c configs/gan.ini --dashboard

The method is from Gulrajani and others, "Improved Training of Wasserstein GANs".
"""

from typing import Any

import torch
from torch import Tensor, nn

import dtrain as dt

LATENT_SIZE = 64  # numbers in the generator's input


def generator(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(LATENT_SIZE, 2 * width * 7 * 7), nn.ReLU(), nn.Unflatten(1, (2 * width, 7, 7))),
        *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.ReLU()),
        *(nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Sigmoid()),
    )


def critic(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Flatten(), nn.Linear(2 * width * 7 * 7, 1)),
    )


class Samples(dt.Hook):
    """Shows what the generator makes of the same noise after each epoch."""

    @torch.no_grad()
    def post_epoch(self, trainer: dt.Trainer) -> None:
        if trainer.phase == "train":
            noise = torch.randn(36, LATENT_SIZE, generator=torch.Generator().manual_seed(0))
            trainer.show("samples", trainer.model.generator(noise.to(trainer.estimator.device)))


class GanEstimator(dt.Estimator):
    class Settings(dt.Settings):
        width: int = dt.setting(16, "Channels of the outer layers.", ge=1)
        critic_steps: int = dt.setting(5, "Updates of the critic to one of the generator.", ge=1, live=True)
        penalty: float = dt.setting(10.0, "The weight of the gradient penalty.", ge=0, live=True)

    def build_data(self) -> dt.data.Data:
        return dt.data.Mnist()

    def build_model(self) -> dict[str, nn.Module]:
        return {"critic": critic(self.ctx.width), "generator": generator(self.ctx.width)}

    def build_optimizer(self) -> dict[str, torch.optim.Optimizer]:
        return {name: dt.optim.build(part, self.ctx) for name, part in self.model.items()}

    def build_hooks(self) -> list[dt.Hook]:
        return [Samples()]

    def generate(self, count: int) -> Tensor:
        """Generate images, normalized as the real ones are."""
        assert self.data.normalize is not None
        return self.data.normalize(255 * self.model.generator(torch.randn(count, LATENT_SIZE, device=self.device)))

    def step(self, batch: Any, name: str) -> Tensor | dt.Step | None:
        """The loss of the optimizer `name`, or None in a step that leaves the generator as it is."""
        real = batch[0]
        score = self.model.critic
        if name == "generator":
            is_due = (self.progress.step + 1) % self.ctx.critic_steps == 0
            return -score(self.generate(len(real))).mean() if is_due else None
        fake = self.generate(len(real))  # the generator is frozen while the critic learns
        interpolated = real.lerp(fake, torch.rand(len(real), 1, 1, 1, device=self.device)).requires_grad_()
        (gradient,) = torch.autograd.grad(score(interpolated).sum(), interpolated, create_graph=True)
        penalty = (gradient.flatten(1).norm(dim=1) - 1).square().mean()
        distance = score(real).mean() - score(fake).mean()
        return dt.Step(self.ctx.penalty * penalty - distance, metrics={"distance": distance})

    def valid_step(self, batch: Any) -> Tensor:
        """The sliced Wasserstein distance between real and generated digits, which does not depend on the critic."""
        real = batch[0].flatten(1)
        directions = nn.functional.normalize(torch.randn(real.shape[1], 256, device=self.device), dim=0)
        ranked = [(images @ directions).sort(0).values for images in (real, self.generate(len(real)).flatten(1))]
        return (ranked[0] - ranked[1]).abs().mean()


if __name__ == "__main__":
    dt.main(GanEstimator)
