"""The models that are raced whole, and those whose layers make the suite of real layers. All have random weights.

A library is imported only when one of its models is built, so a missing one loses only those.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

# Its attributes and arguments differ from model to model.
Network = Any


def _forward(network: Network, x: Tensor) -> object:
    return network(x)


@dataclass(frozen=True)
class Model:
    build: Callable[[], Network]
    batch: int
    sample: tuple[int, ...]
    """The shape of one of the batch's inputs."""
    call: Callable[[Network, Tensor], object] = _forward
    """Returns a tensor, or containers of them."""
    trains: bool = True
    """Whether a raced step includes the gradients."""

    @property
    def layouts(self) -> tuple[str, ...]:
        """PyTorch has channels-last tensors only from two spatial axes up."""
        return ("nhwc", "nchw") if len(self.sample) > 2 else ("nchw",)


def _make(library: str, name: str, *arguments: object, **settings: object) -> Callable[[], Network]:
    return lambda: getattr(import_module(library), name)(*arguments, **settings)


def _timm(name: str, size: int = 224, batch: int = 128) -> Model:
    return Model(_make("timm", "create_model", name), batch, (3, size, size))


def _torchvision(name: str, **settings: object) -> Callable[[], Network]:
    return _make("torchvision.models", "get_model", name, **settings)


def _with_backbone(name: str) -> Callable[[], Network]:
    """Left to themselves, torchvision's detection and segmentation models download their backbone's weights."""
    return _torchvision(name, weights_backbone=None)


def _transformers(name: str, **settings: object) -> Callable[[], Network]:
    def build() -> Network:
        kind = getattr(import_module("transformers"), name)
        return kind(kind.config_class(**settings))

    return build


def _diffusers(name: str, **settings: object) -> Callable[[], Network]:
    return _make("diffusers", name, **settings)


def _part(build: Callable[[], Network], path: str) -> Callable[[], Network]:
    return lambda: build().get_submodule(path)


def _detect(network: Network, x: Tensor) -> object:
    """The backbone and the head. Matching and suppressing boxes has no convolution, and cannot be captured."""
    return network.head(list(network.backbone(x).values()))


def _propose(network: Network, x: Tensor) -> object:
    return network.rpn.head(list(network.backbone(x).values()))


def _find_masks(heads: Network, x: Tensor) -> object:
    return heads.mask_predictor(heads.mask_head(x))


def _find_keypoints(heads: Network, x: Tensor) -> object:
    return heads.keypoint_predictor(heads.keypoint_head(x))


def _denoise(network: Network, x: Tensor) -> object:
    return network(x, x.new_ones(1, dtype=torch.long)).sample


def _denoise_with_text(network: Network, x: Tensor) -> object:
    text = x.new_ones(len(x), 77, network.config.cross_attention_dim)
    return network(x, x.new_ones(1, dtype=torch.long), text).sample


def _autoencode(network: Network, x: Tensor) -> object:
    return network(x).sample


def _decode(network: Network, x: Tensor) -> object:
    return network.decode(x).sample


def _encode_and_decode(network: Network, x: Tensor) -> object:
    """A codec without its quantiser."""
    return network.decoder(network.encoder(x))


def _encode_pyramid(network: Network, x: Tensor) -> object:
    """The backbone and the encoder of RT-DETR and its descendants."""
    features = network.backbone.model(x).feature_maps
    return network.encoder([project(each) for project, each in zip(network.encoder_input_proj, features, strict=True)])


_STABLE_DIFFUSION_VAE = _diffusers(
    "AutoencoderKL",
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=[128, 256, 512, 512],
    layers_per_block=2,
)
_SDXL_UNET = _diffusers(
    "UNet2DConditionModel",
    down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    block_out_channels=[320, 640, 1280],
    attention_head_dim=[5, 10, 20],
    cross_attention_dim=2048,
    use_linear_projection=True,
)
_WAV2LETTER = _make("torchaudio.models", "Wav2Letter", input_type="mfcc", num_features=13)
# With the default range, the signal dies out on its way through the layers.
_HIFIGAN = _transformers("SpeechT5HifiGan", initializer_range=0.03)
_MASK_RCNN, _KEYPOINT_RCNN = _with_backbone("maskrcnn_resnet50_fpn"), _with_backbone("keypointrcnn_resnet50_fpn")

RACED = {
    "resnet50_b1": replace(_timm("resnet50", batch=1), trains=False),
    "resnet50": _timm("resnet50"),
    "convnext_tiny": _timm("convnext_tiny"),
    "efficientnet_b0": _timm("efficientnet_b0"),
    "diffusion_unet": Model(
        _diffusers("UNet2DModel", block_out_channels=(128, 256, 384, 512)), 32, (3, 64, 64), _denoise
    ),
    "vae_decoder": Model(_part(_STABLE_DIFFUSION_VAE, "decoder"), 2, (4, 64, 64), trains=False),
    "retinanet": Model(_with_backbone("retinanet_resnet50_fpn"), 8, (3, 800, 1088), _detect),
    "ssd300": Model(_with_backbone("ssd300_vgg16"), 32, (3, 300, 300), _detect),
    "hifigan": Model(_HIFIGAN, 8, (400, 80), trains=False),
    "wav2vec2": Model(_make("torchaudio.models", "wav2vec2_base"), 8, (160_000,)),
    "wav2letter": Model(_WAV2LETTER, 32, (13, 1500)),
    "r2plus1d_18": Model(_torchvision("r2plus1d_18"), 16, (3, 16, 112, 112)),
}

# The half whose layers may be fitted and tuned on. The raced models get profiled, so they belong to it.
TUNING = {name: model for name, model in RACED.items() if name != "resnet50_b1"} | {
    # Classification
    "mobilenetv2": _timm("mobilenetv2_100"),
    "resnext50": _timm("resnext50_32x4d"),
    "inception_v3": _timm("inception_v3", 299),
    "mobilevit_s": _timm("mobilevit_s", 256),
    "ghostnet": _timm("ghostnet_100"),
    "cspdarknet53": _timm("cspdarknet53", 256, batch=64),
    "vit_base": _timm("vit_base_patch16_224"),
    # Detection
    "d_fine": Model(_transformers("DFineModel"), 8, (3, 640, 640), _encode_pyramid),
    "keypoint_rcnn_head": Model(_part(_KEYPOINT_RCNN, "roi_heads"), 128, (256, 14, 14), _find_keypoints),
    # Segmentation
    "deeplabv3": Model(_with_backbone("deeplabv3_resnet50"), 8, (3, 520, 520)),
    "segformer": Model(_transformers("SegformerForSemanticSegmentation", num_labels=150), 16, (3, 512, 512)),
    # Diffusion
    "stable_diffusion_unet": Model(
        _diffusers("UNet2DConditionModel", cross_attention_dim=768), 8, (4, 64, 64), _denoise_with_text
    ),
    # Video
    "r3d_18": Model(_torchvision("r3d_18"), 16, (3, 16, 112, 112)),
    "cogvideox_vae": Model(_diffusers("AutoencoderKLCogVideoX"), 2, (16, 3, 32, 32), _decode),
    # Speech
    "whisper_small": Model(
        _part(_transformers("WhisperModel", d_model=768, encoder_attention_heads=12), "encoder"), 16, (80, 3000)
    ),
    # Audio codecs
    "encodec": Model(_transformers("EncodecModel"), 32, (1, 24_000), _encode_and_decode),
    "dac": Model(_transformers("DacModel"), 16, (1, 16_384), _encode_and_decode),
}

# The half that only judges. Moving a model from one half to the other changes the sample, and voids its figures.
HELD_OUT = {
    # Classification
    "densenet121": _timm("densenet121", batch=64),
    "regnety_032": _timm("regnety_032"),
    "mobilenetv3": _timm("mobilenetv3_large_100"),
    "xception41": _timm("xception41", 299, batch=32),
    "repvgg_b0": _timm("repvgg_b0"),
    "maxvit_tiny": _timm("maxvit_tiny_tf_224", batch=64),
    "nfnet_l0": _timm("nfnet_l0"),
    "mixnet_m": _timm("mixnet_m"),
    "fastvit_t8": _timm("fastvit_t8", 256),
    "shufflenet_v2": Model(_torchvision("shufflenet_v2_x1_0"), 128, (3, 224, 224)),
    # Detection
    "ssdlite": Model(_with_backbone("ssdlite320_mobilenet_v3_large"), 24, (3, 320, 320), _detect),
    "rt_detr": Model(_transformers("RTDetrModel"), 4, (3, 640, 640), _encode_pyramid),
    "mask_rcnn": Model(_MASK_RCNN, 2, (3, 768, 1344), _propose),
    "mask_rcnn_head": Model(_part(_MASK_RCNN, "roi_heads"), 256, (256, 14, 14), _find_masks),
    # Segmentation and depth
    "lraspp": Model(_with_backbone("lraspp_mobilenet_v3_large"), 8, (3, 512, 1024)),
    "upernet": Model(_transformers("UperNetForSemanticSegmentation", num_labels=150), 4, (3, 512, 512)),
    "depth_anything": Model(_transformers("DepthAnythingForDepthEstimation"), 8, (3, 518, 518)),
    # Diffusion
    "sdxl_unet": Model(_SDXL_UNET, 4, (4, 128, 128), _denoise_with_text),
    "taesd": Model(_diffusers("AutoencoderTiny"), 8, (3, 512, 512), _autoencode),
    "dc_ae": Model(_diffusers("AutoencoderDC"), 4, (3, 256, 256), _autoencode),
    # Video
    "s3d": Model(_torchvision("s3d"), 8, (3, 16, 224, 224)),
    "mvit_v2_s": Model(_torchvision("mvit_v2_s"), 8, (3, 16, 224, 224)),
    "wan_vae": Model(_diffusers("AutoencoderKLWan"), 2, (16, 3, 30, 52), _decode),
    # Speech
    "parakeet": Model(_transformers("ParakeetEncoder"), 16, (1600, 80)),
    "moonshine": Model(_part(_transformers("MoonshineModel"), "encoder"), 32, (160_000,)),
    "speech2text": Model(_part(_transformers("Speech2TextModel"), "encoder"), 32, (1200, 80)),
    # Audio codecs
    "mimi": Model(_transformers("MimiModel"), 8, (1, 96_000), _encode_and_decode),
    "oobleck": Model(_diffusers("AutoencoderOobleck"), 4, (64, 32), _decode),
}
