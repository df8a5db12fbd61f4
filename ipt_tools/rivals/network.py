"""A trainable copy of CLIP's image encoder, with one head for each phase.

Shapes  B images, L tokens per image, W token width, D embedding dimension, C classes seen.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

import ipt
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.acceleration.vit import run_vit_body, run_vit_head

ENCODER_PREFIX = "tower."  # The image encoder's keys in a saved state start with this.


class Network(nn.Module):
    """The image encoder, `tower` as in open_clip, and linear heads."""

    def __init__(self, backbone: ipt.Backbone) -> None:
        super().__init__()
        self.tower: Any = copy_encoder_in_float32(backbone).requires_grad_()
        self.heads = nn.ModuleList()
        self.device = backbone.device
        self.precision = backbone.precision

    def add_classes(self, class_count: int) -> None:
        """Add the parameters of a phase with `class_count` classes."""
        self.heads.append(make_zero_linear(self.tower.output_dim, class_count, self.device))

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` as float32 features. Only the encoder runs in mixed precision."""
        with torch.autocast(self.device.type, torch.bfloat16, self.precision == torch.bfloat16):
            tokens, _ = run_vit_body(self.tower, pixels)
            return self.pool_tokens(tokens).float()

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Reduce `tokens` (B, L, W), the input of the last block, to CLIP's embeddings (B, D)."""
        return run_vit_head(self.tower, tokens, None)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Apply every phase's head to `features`, and concatenate the outputs (B, C)."""
        return torch.cat([head(features) for head in self.heads], dim=1)

    def list_added_parameters(self) -> list[nn.Parameter]:
        """The parameters that the method adds to the image encoder, such as its heads."""
        return [p for name, p in self.named_parameters() if not name.startswith(ENCODER_PREFIX)]


def copy_encoder_in_float32(backbone: ipt.Backbone) -> Any:
    """Copy the ViT of `backbone` in float32, reloading it if its weights are in bfloat16.

    From weights that lie exactly on bfloat16 values, autocast would round every small update away.
    """
    ipt.require(backbone.vit, f"fine-tuning needs a plain ViT, got {backbone.identity['name']}")
    if any(parameter.dtype != torch.float32 for parameter in backbone.vit.parameters()):
        arguments = ipt.get_backbone_arguments(backbone.identity)
        backbone = FastBackbone(**arguments, device=backbone.device, precision=torch.float32)
    return copy.deepcopy(backbone.vit)


def make_zero_linear(input_dim: int, output_dim: int, device: torch.device) -> nn.Linear:
    """Create a linear layer of zeros, without sampling from torch's global generator."""
    layer = nn.Linear(input_dim, output_dim, device="meta").to_empty(device=device)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
