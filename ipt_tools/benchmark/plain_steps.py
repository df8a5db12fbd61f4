"""The training benchmark's references: steps of iCaRL and L2P, written plainly on open_clip.

They use the same losses and inputs as ours, so L2P gets precomputed queries and no augmentation.
They run eagerly, and run the whole last block.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import transforms

import ipt
from ipt_tools.rivals.base import ENCODER_LEARNING_RATE
from ipt_tools.rivals.icarl import icarl_loss
from ipt_tools.rivals.images import MIN_CROP_AREA
from ipt_tools.rivals.optimization import MAX_GRADIENT_NORM

CLASSES_PER_PHASE = 10


class PlainICaRL:
    """Fine-tunes a copy of the image encoder `vit` and a linear head, with a frozen teacher."""

    def __init__(self, vit: Any, device: torch.device) -> None:
        head = nn.Linear(vit.output_dim, 2 * CLASSES_PER_PHASE, device=device)
        self.network = nn.Sequential(copy.deepcopy(vit), head).requires_grad_()
        self.teacher = copy.deepcopy(self.network).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), ENCODER_LEARNING_RATE, fused=True
        )

    @staticmethod
    def make_transform(vit: Any, test_transform: Any) -> Any:
        """Replace the resizing of `test_transform` by torchvision's random crop and flip."""
        bicubic = transforms.InterpolationMode.BICUBIC
        scale = (MIN_CROP_AREA, 1.0)
        crop = transforms.RandomResizedCrop(vit.image_size, scale, interpolation=bicubic)
        *_, to_rgb, to_tensor, normalize = test_transform.transforms
        flip = transforms.RandomHorizontalFlip()
        return transforms.Compose([crop, flip, to_rgb, to_tensor, normalize])

    def run_step(self, pixels: Tensor, y: Tensor, autocast: bool) -> None:
        """Take one optimizer step on `pixels` of the new classes `y`."""
        with torch.autocast(pixels.device.type, torch.bfloat16, autocast):
            logits = self.network(pixels)
            with torch.no_grad():
                old_logits = self.teacher(pixels)[:, :CLASSES_PER_PHASE]
        icarl_loss(logits.float(), old_logits.float(), CLASSES_PER_PHASE + y).backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class PlainL2P:
    """Trains a prompt pool and its keys through the frozen image encoder `vit`."""

    def __init__(self, vit: Any, device: torch.device) -> None:
        self.vit = vit.requires_grad_(False)
        self.config = config = ipt.Config()
        token_width, embedding_dim = vit.proj.shape
        prompts = torch.rand(config.pool_size, config.prompt_length, token_width, device=device)
        self.prompts = nn.Parameter(prompts)
        self.keys = nn.Parameter(torch.randn(config.pool_size, embedding_dim, device=device))
        self.queries = torch.randn(config.batch_size, embedding_dim, device=device)
        self.categories = torch.randn(CLASSES_PER_PHASE, embedding_dim, device=device)
        self.optimizer = torch.optim.Adam([self.prompts, self.keys], config.prompt_rate)

    @staticmethod
    def make_transform(vit: Any, test_transform: Any) -> Any:
        """L2P trains without augmentation."""
        return test_transform

    def run_step(self, pixels: Tensor, y: Tensor, autocast: bool) -> None:
        """Take one optimizer step on `pixels` of the classes `y`."""
        config = self.config
        cosines, indices = ipt.similarity(self.queries, self.keys).topk(config.prompts_per_image)
        with torch.autocast(pixels.device.type, torch.bfloat16, autocast):
            embeddings = self.encode_with_prompts(pixels, self.prompts[indices].flatten(1, 2))
        logits = config.scale * ipt.similarity(embeddings.float(), self.categories)
        key_loss = config.key_weight * (1 - cosines).sum(dim=1).mean()
        (F.cross_entropy(logits, y) + key_loss).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def encode_with_prompts(self, pixels: Tensor, prompts: Tensor) -> Any:
        """Embed `pixels` as (B, D), with `prompts` appended to their tokens."""
        vit = self.vit
        patches = vit.conv1(pixels).flatten(2).mT
        class_token = vit.class_embedding.expand(len(pixels), 1, -1)
        tokens = torch.cat([class_token, patches], dim=1) + vit.positional_embedding
        tokens = torch.cat([vit.ln_pre(tokens), prompts], dim=1)
        mask = tokens.new_zeros(tokens.shape[1], tokens.shape[1])
        mask[:, -prompts.shape[1] :] = -self.config.prompt_offset
        return vit.ln_post(vit.transformer(tokens, attn_mask=mask)[:, 0]) @ vit.proj
