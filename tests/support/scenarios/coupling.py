"""Runs whose loss couples the samples of different ranks."""

import dtrain as dt
from support.estimators import Noisy, Plain
from support.programs import Contrastive, info_nce


def ungathered():
    try:
        dt.train(type("Ungathered", (Contrastive,), {"step": lambda self, batch: info_nce(*self.model(*batch))}))
    except dt.ConfigError as error:
        return str(error)


def retested():
    """A term that sets in after step 2 on one rank is refused by all. Tests that pass or fail leave no trace."""

    class Warming(Plain):
        def step(self, batch):
            scores = self.model(batch[0])
            return super().step(batch).loss + (self.progress.step > 2 and dt.is_chief()) * info_nce(scores, scores)

    class Picky(Noisy):
        def step(self, batch):
            assert len(batch[0]) == 5 or dt.is_chief() or self.progress.step != 2
            return super().step(batch)

    with dt.ctx(batch_size=5 * dt.size(), samples=20 * dt.size(), max_ep=2):
        dt.train(Picky, model_dir="retested")
        dt.train(Picky, model_dir="untested", allow_coupling=True)
        try:
            dt.train(Warming, model_dir="warming")
        except dt.ConfigError as error:
            return str(error)
