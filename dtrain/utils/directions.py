"""Which way a metric improves, as far as its name tells."""

import re

_HIGHER_IS_BETTER = re.compile(r"top\d+|acc|accuracy|f1|m?iou|dice|auc|auroc|map|precision|recall|r2|psnr|ssim|bleu")
_LOWER_IS_BETTER = re.compile(r"loss|error|cross_entropy|entropy|perplexity|mae|mse|rmse")


def direction(name: str) -> str | None:
    """The way in which a metric improves, "max" or "min", if the last word of its name tells."""
    word = re.split(r"[/_]", name.lower())[-1]
    if _HIGHER_IS_BETTER.fullmatch(word):
        return "max"
    if _LOWER_IS_BETTER.fullmatch(word):
        return "min"
    return None
