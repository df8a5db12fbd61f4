"""Concatenated features: CLIP's final embedding, then pooled outputs of intermediate blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ipt
from ipt_tools.acceleration.vit import run_vit_body, run_vit_head

# Pooling excludes this fitted fraction of the patches on each side: 3x3 of ViT-B/32's 7x7 remain.
MARGIN = 2 / 7


def select_intermediate_blocks(vit: Any) -> slice:
    """Select the third quarter of the blocks of `vit` (7 to 9 of 12), or none if it is None."""
    depth = len(vit.transformer.resblocks) if vit else 0
    return slice(depth // 2, 3 * depth // 4)


def get_intermediate_dim(backbone: ipt.Backbone) -> int:
    """The token width of `backbone`, or 0 if it has no intermediate blocks to pool."""
    blocks = select_intermediate_blocks(backbone.vit)
    return len(backbone.vit.class_embedding) if blocks.stop > blocks.start else 0


def extract_features(backbone: ipt.Backbone, pixels: Tensor) -> Tensor:
    """Encode `pixels` as the final embedding followed by the intermediate features.

    Both come from one forward pass of `backbone`, and each is L2-normalized.
    """
    if not get_intermediate_dim(backbone):
        return F.normalize(backbone.features(pixels))
    height, width = backbone.vit.grid_size
    top = round(MARGIN * (height - 1))
    left = round(MARGIN * (width - 1))
    pooled = []  # For each block, the mean of its central patch tokens.

    def pool_patches(tokens: Tensor) -> None:
        patches = tokens[:, 1:].unflatten(1, (height, width))
        mean = patches[:, top : height - top, left : width - left].float().mean(dim=(1, 2))
        pooled.append(F.normalize(mean - mean.mean(dim=1, keepdim=True)))

    with backbone.autocast():
        tokens, _ = run_vit_body(backbone.vit, pixels, block_hook=pool_patches)
        embedding = run_vit_head(backbone.vit, tokens, None).float()
    intermediate = torch.stack(pooled[select_intermediate_blocks(backbone.vit)]).sum(dim=0)
    return torch.cat([F.normalize(embedding), F.normalize(intermediate)], dim=1)
