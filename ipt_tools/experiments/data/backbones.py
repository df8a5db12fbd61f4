"""The specification of a backbone, which identifies its embeddings without loading its weights."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
lazy import open_clip

import ipt
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.experiments import versions
from ipt_tools.hashing import hash_file, hash_value
from ipt_tools.load_errors import explain_load_errors
from ipt_tools.plus import features

DEFAULT_VIT_SIZES = {"image_size": 224, "patch_size": 16, "layers": 12, "width": 768}  # ViT-B/16
BLOCK_WEIGHTS_PER_SQUARED_WIDTH = 12  # 4 in the attention and 8 in the MLP.
FLOPS_PER_WEIGHT = 2  # One multiplication and one addition, for each token.


@dataclass(frozen=True)
class BackboneSpec:
    """The arguments of a `FastBackbone`, and what is known of it before it is loaded."""

    name: str
    weights: str
    quick_gelu: bool | None
    device: torch.device
    precision: torch.dtype
    accelerate: bool  # Whether to use a `CudaBackbone`, which changes only rounding.
    embedding_dim: int
    flops: float  # An estimate, for one image.
    identity: str  # A hash of all that determines an embedding, except the precision.
    features_hash: str  # Of plus/features.py, which determines the intermediate-layer features.

    def get_cache_directory(self, cache_root: Path, dataset_name: str) -> Path:
        """The directory under `cache_root` for this backbone's embeddings of a dataset."""
        precision = str(self.precision).removeprefix("torch.")
        return cache_root / f"{self.identity}-{precision}" / dataset_name


def make_backbone_spec(
    name: str,
    weights: str,
    quick_gelu: bool | None,
    device: torch.device,
    precision: str | None,
    accelerate: bool = False,
) -> BackboneSpec:
    """Specify a backbone by the arguments of `ipt.Backbone`. `precision` names a dtype."""
    with explain_load_errors(name, weights):
        kwargs = ipt.resolve_clip_kwargs(name, weights, quick_gelu)
    architecture = open_clip.get_model_config(kwargs["model_name"])
    if os.path.isabs(kwargs["pretrained"] or ""):  # A file is identified by content, not by path.
        kwargs["pretrained"] = hash_file(weights)
    return BackboneSpec(
        name=name,
        weights=weights,
        quick_gelu=quick_gelu,
        device=device,
        precision=ipt.resolve_precision(getattr(torch, precision) if precision else None, device),
        accelerate=accelerate,
        embedding_dim=architecture["embed_dim"],
        flops=estimate_vit_flops(architecture["vision_cfg"]),
        identity=hash_value([kwargs, architecture, versions.ENCODER_VERSION]),
        features_hash=versions.hash_code(versions.find_source_files(features.__name__)),
    )


def estimate_vit_flops(vision_config: dict[str, Any]) -> float:
    """The operations per image. A size that `vision_config` lacks is that of ViT-B/16."""
    given_sizes = {name: value for name, value in vision_config.items() if isinstance(value, int)}
    sizes = DEFAULT_VIT_SIZES | given_sizes
    token_count = (sizes["image_size"] / sizes["patch_size"]) ** 2 + 1
    weight_count = BLOCK_WEIGHTS_PER_SQUARED_WIDTH * sizes["width"] ** 2 * sizes["layers"]
    return FLOPS_PER_WEIGHT * weight_count * token_count


@lru_cache(maxsize=1)  # One backbone stays in memory.
def load_backbone(backbone_spec: BackboneSpec) -> FastBackbone:
    return FastBackbone(
        backbone_spec.name,
        backbone_spec.weights,
        quick_gelu=backbone_spec.quick_gelu,
        device=backbone_spec.device,
        precision=backbone_spec.precision,
    )
