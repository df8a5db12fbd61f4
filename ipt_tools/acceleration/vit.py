"""open_clip's plain ViT in parts, so that its last block computes only the tokens that are read.

Shapes  B images, L tokens per image, W token width, D embedding dimension.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ipt


def run_vit_body(
    vit: Any,
    pixels: Tensor,
    prompts: Tensor | None = None,
    offset: float = 0,
    block_hook: Callable[[Tensor], None] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Compute the tokens (B, L, W) that enter the last block of `vit`, and their attention mask.

    `pixels`, `prompts` and `offset` are as in `ipt.Backbone.features`. `block_hook` is called with
    the tokens that leave each block.
    """
    with torch.autocast(pixels.device.type, enabled=False):
        patches = embed_patches(vit.conv1, pixels)  # (B, patches, W)
        class_token = vit.class_embedding.expand(len(patches), 1, -1)
        tokens = vit.ln_pre(torch.cat([class_token, patches], dim=1) + vit.positional_embedding)
    tokens, mask = ipt.append_prompts(tokens, prompts, offset)
    for block in vit.transformer.resblocks[:-1]:
        tokens = block(tokens, attn_mask=mask)
        if block_hook is not None:
            block_hook(tokens)
    return tokens, mask


def embed_patches(convolution: nn.Conv2d, pixels: Tensor) -> Tensor:
    """Apply `convolution` to `pixels` as a matrix product, for the tokens (B, patches, W).

    cuDNN would run the convolution in TF32, even where float32 was requested.
    """
    height, width = convolution.kernel_size
    patches = pixels.unfold(2, height, height).unfold(3, width, width)  # (B, 3, rows, columns, ...)
    vectors = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
    return F.linear(vectors, convolution.weight.flatten(1), convolution.bias)


def run_vit_head(vit: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Finish the embeddings (B, D), from the `tokens` and the `mask` of `run_vit_body`."""
    class_token = run_vit_last_block(vit, tokens, 1, mask)[:, 0]
    embeddings: Tensor = vit.ln_post(class_token) @ vit.proj
    return embeddings


def run_vit_last_block(vit: Any, tokens: Tensor, count: int, mask: Tensor | None) -> Tensor:
    """Compute the last block's output (B, count, W) for only the first `count` of `tokens`."""
    block = vit.transformer.resblocks[-1]
    if mask is not None:
        mask = mask[:count]
    normalized = block.ln_1(tokens)
    attention_output = block.attention(normalized[:, :count], normalized, normalized, mask)
    residual: Tensor = tokens[:, :count] + block.ls_1(attention_output)
    mlp_output: Tensor = block.ls_2(block.mlp(block.ln_2(residual)))
    return residual + mlp_output
