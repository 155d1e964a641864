"""Images in class folders: python apps/imagenet.py -c configs/finetune.ini --data_dir FOLDER"""

from typing import Any

from torch import nn

import dtrain as dt


class Torchvision:
    """A classifier of torchvision by name, with the input size and preprocessing of its published weights."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.models = dt.require("torchvision.models", f"model_name = {name}")
        known = self.models.list_models(self.models)
        if name not in known:
            hint = dt.did_you_mean(name, known) or f" For one of timm's, write timm/{name}."
            raise dt.ConfigError(f"model_name = {name}: torchvision has no such classifier.{hint}")
        transforms = self.models.get_model_weights(name).DEFAULT.transforms()
        self.size = transforms.crop_size[0]
        self.resize = transforms.resize_size[0]
        self.preprocessing = {
            "mean": transforms.mean,
            "std": transforms.std,
            "interpolation": transforms.interpolation.value,
        }

    def build(self, size: int, classes: int) -> nn.Module:
        options: dict[str, Any] = {"image_size": size} if self.name.startswith("vit_") else {}
        if self.name in ("googlenet", "inception_v3"):  # one output, and the input scaling of the published weights
            options = {"aux_logits": False, "transform_input": True, "init_weights": True}
        return self.models.get_model(self.name, num_classes=classes, **options)

    def pretrained(self, size: int) -> nn.Module:
        return self.models.get_model(self.name, weights="DEFAULT")


class Timm:
    """A model of timm by name, with the input size and preprocessing of its published weights."""

    def __init__(self, name: str) -> None:
        self.name = name.removeprefix("timm/")
        self.timm = dt.require("timm", f"model_name = {name}")
        known = [*self.timm.list_models(), *self.timm.list_pretrained()]
        if self.name not in known:
            hint = dt.did_you_mean(name, (f"timm/{other}" for other in known))
            raise dt.ConfigError(f"model_name = {name}: timm has no such model.{hint}")
        config = self.timm.get_pretrained_cfg(self.name) or self.timm.models.PretrainedCfg()
        self.size = config.input_size[-1]
        self.resize = int(config.input_size[-1] / min(config.crop_pct, 1))
        self.preprocessing = {"mean": config.mean, "std": config.std, "interpolation": config.interpolation}
        self.fixed_size = config.fixed_input_size

    def build(self, size: int, classes: int | None = None, pretrained: bool = False) -> nn.Module:
        img_size = size if self.fixed_size else None
        return self.timm.create_model(self.name, pretrained, num_classes=classes, img_size=img_size)

    def pretrained(self, size: int) -> nn.Module:
        return self.build(size, pretrained=True)


class ImageNetEstimator(dt.ClassEstimator):
    """Trains or fine-tunes a model of torchvision or timm on a folder of class folders."""

    class Settings(dt.Settings):
        name: str = "imagenet"
        model_name: str = dt.setting(
            "resnet50", "A model of torchvision, or timm/NAME.", fixed="the saved weights are that model's"
        )
        pretrained: bool = dt.setting(False, "Start from the model's published weights.")
        image_size: int | None = dt.setting(None, "The side of the model's input (default: the model's own).", ge=1)
        resize: int | None = dt.setting(None, "The shorter side before evaluation's crop (default: in ratio).", ge=1)
        min_crop: float = dt.setting(0.08, "The least share of an image that a training crop covers.", gt=0, le=1)
        hold_out: float = dt.setting(
            0.1, "The share kept for validation where there is no val folder.", ge=0, lt=1, fixed="it splits the data"
        )

    def source(self) -> Torchvision | Timm:
        name = self.ctx.model_name
        return Timm(name) if name.startswith("timm/") else Torchvision(name)

    def build_data(self) -> dt.data.Data:
        source = self.source()
        size = self.ctx.image_size or source.size
        resize = self.ctx.resize or size * source.resize // source.size
        # Its other arguments come from the settings of the same names.
        return dt.data.ImageNet(image_size=size, resize=resize, **source.preprocessing)

    def build_model(self) -> nn.Module:
        source = self.source()
        name = self.ctx.model_name
        image_size = self.data.about.shape[-1]
        model = source.build(image_size, len(self.data.about.classes))
        if self.ctx.pretrained and self.fresh:
            try:
                weights = source.pretrained(image_size).state_dict()
            except (OSError, RuntimeError) as error:
                raise dt.ConfigError(
                    f"pretrained = true: the weights of {name} could not be fetched ({error})."
                    " Turn it off, and give a weights file as init_from."
                ) from None
            dt.load_what_fits(model, weights, name)
        return model


if __name__ == "__main__":
    dt.main(ImageNetEstimator)
