"""Models of timm and torchvision, narrowed and shortened where their constructors allow it."""

import functools
from typing import Any

import torch

from .cases import CLASSES, Case, Inputs, WithLoss, classes, images

_ONE_EACH = (1, 1, 1, 1)
_TOKENS = {"img_size": 32, "depth": 1, "embed_dim": 32, "num_heads": 4}

# The size of the images, and the constructor's keywords.
_TIMM: dict[str, tuple[int, dict[str, Any]]] = {
    "convnext_tiny": (64, {"depths": _ONE_EACH, "dims": (8, 16, 24, 32)}),
    "maxvit_pico_rw_256": (64, {"img_size": 64, "depths": _ONE_EACH, "embed_dim": (32, 32, 32, 32)}),
    "xcit_nano_12_p16_224": (32, _TOKENS),
    "cait_xxs24_224": (32, _TOKENS),
    "eva02_tiny_patch14_224": (28, _TOKENS | {"img_size": 28}),
    "efficientvit_b0": (64, {"depths": (1, 1, 1, 1, 1), "head_widths": (32, 40)}),
    "repvit_m0_9": (64, {"depth": _ONE_EACH, "embed_dim": (16, 16, 32, 32)}),
    "pvt_v2_b0": (64, {"depths": _ONE_EACH, "embed_dims": (8, 16, 20, 32)}),
    "coat_lite_tiny": (64, {"img_size": 64, "serial_depths": _ONE_EACH, "embed_dims": (16, 16, 32, 32)}),
    "edgenext_xx_small": (64, {"depths": (1, 2, 1, 1), "dims": (8, 16, 24, 32)}),
    "resnest14d": (64, {"channels": (8, 8, 16, 16), "stem_width": 8}),
    "test_efficientnet": (64, {}),
    "test_nfnet": (64, {}),
}


def _torchvision_models() -> dict[str, Any]:
    from torchvision import models
    from torchvision.models.video import resnet as video

    def small_video(**keywords: Any) -> Any:
        model = video.VideoResNet(video.BasicBlock, [video.Conv3DSimple] * 4, [1] * 4, video.BasicStem)
        model.layer3 = model.layer4 = torch.nn.Identity()
        model.fc = torch.nn.Linear(128, keywords["num_classes"])
        return model

    partial = functools.partial
    return {
        "resnet": partial(models.ResNet, models.resnet.BasicBlock, _ONE_EACH),
        "densenet": partial(models.DenseNet, 4, (2, 2), 8),
        "mobilenet_v3": partial(models.mobilenet_v3_small, width_mult=0.25),
        "shufflenet_v2": partial(models.ShuffleNetV2, [2, 1, 1], [8, 16, 24, 32, 40]),
        "squeezenet": models.squeezenet1_1,
        "vision_transformer": partial(models.VisionTransformer, 64, 16, 1, 4, 32, 40),
        "swin_transformer": partial(models.SwinTransformer, [4, 4], 16, [2, 1], [2, 4], [7, 7]),
        "video_resnet": small_video,
    }


_TORCHVISION = (
    "resnet densenet mobilenet_v3 shufflenet_v2 squeezenet vision_transformer swin_transformer video_resnet"
)


def _smoothed_loss(model: Any, x: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(model(x), labels, label_smoothing=0.1)


def _from_timm(name: str) -> tuple[Any, Inputs]:
    import timm

    size, keywords = _TIMM[name]
    model = timm.create_model(name, num_classes=CLASSES, **keywords)
    return WithLoss(model, _smoothed_loss), {"x": images(size), "labels": classes()}


def _from_torchvision(name: str) -> tuple[Any, Inputs]:
    x = torch.stack([images(12) for _ in range(4)], 2) if name == "video_resnet" else images(64)
    model = _torchvision_models()[name](num_classes=CLASSES)
    return WithLoss(model, _smoothed_loss), {"x": x, "labels": classes()}


CASES = {name: Case("vision", "timm", functools.partial(_from_timm, name)) for name in _TIMM} | {
    name: Case("vision", "torchvision", functools.partial(_from_torchvision, name))
    for name in _TORCHVISION.split()
}
