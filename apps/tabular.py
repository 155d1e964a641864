"""A column of a CSV file, learnt from the others: python apps/tabular.py -c configs/tabular.ini

For a file of your own, add --table FILE --target COLUMN.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dtrain as dt

FIXED = "the model's inputs and outputs depend on it"  # why a resume cannot change a setting


class Unscale(nn.Module):
    """Scales the output to the target's units.

    So the layers learn numbers near 1, while metrics, predictions and exports need no conversion.
    """

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.mean = mean
        self.std = std

    def forward(self, scaled: Tensor) -> Tensor:
        return scaled.to(torch.float32) * self.std + self.mean


class TabularEstimator(dt.Estimator):
    class Settings(dt.Settings):
        table: Path | None = dt.setting(None, "The CSV file to learn from.")
        target: str | None = dt.setting(None, "The name of the column to learn.", fixed=FIXED)
        task: Literal["classification", "regression"] = dt.setting("classification", "What is learnt.", fixed=FIXED)
        valid_table: Path | None = dt.setting(None, "A CSV file to validate on (default: rows held out of table).")
        test_table: Path | None = dt.setting(None, "What predict reads without --input (default: as validation).")
        valid_fraction: float = dt.setting(0.2, "The share of the rows that is held out.", ge=0, lt=1, fixed=FIXED)
        ignore: list[str] | str = dt.setting([], "Columns that are not learnt from, as in id,name.", fixed=FIXED)
        categorical: list[str] | str = dt.setting([], "Columns whose numbers are codes, not amounts.", fixed=FIXED)
        group_column: str | None = dt.setting(None, "A column whose rows are held out together.", fixed=FIXED)
        encoding: str | None = dt.setting(None, "The files' encoding, such as cp1252 (default: UTF-8).")
        decimal: str | None = dt.setting(None, "The decimal mark, . or , (default: what each file shows).")
        hidden: list[int] = dt.setting([64, 64], "The width of each hidden layer.", fixed="the weights depend on it")
        dropout: float = dt.setting(0.1, "Dropout after each hidden layer.", ge=0, lt=1)

    def build_data(self) -> dt.data.Data:
        return dt.data.Csv()  # its arguments come from the settings of the same names

    def build_model(self) -> nn.Module:
        about = self.data.about
        model = nn.Sequential()
        width = about.shape[0]
        for hidden in self.ctx.hidden:
            model.extend([nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(self.ctx.dropout)])
            width = hidden
        if about.classes:
            return model.append(nn.Linear(width, len(about.classes)))
        return model.extend([nn.Linear(width, 1), Unscale(about.target.mean, about.target.std)])

    def build_criterion(self) -> Callable[..., Tensor]:
        if self.data.classes:
            return nn.CrossEntropyLoss()
        std = self.data.about.target.std  # so that one learning rate suits any unit
        return lambda output, target: F.mse_loss(output / std, target / std)

    def build_metrics(self) -> list[str]:
        defaults = ["top1"] if self.data.classes else ["mae", "rmse"]
        return [*defaults, *self.ctx.metrics]


if __name__ == "__main__":
    dt.main(TabularEstimator)
