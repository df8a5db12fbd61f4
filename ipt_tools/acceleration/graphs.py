"""A pass through a ViT as a CUDA graph of compiled blocks.

Run eagerly, a training step spends most of its time on elementwise kernels and on launching
kernels. Compilation fuses the former, and a CUDA graph replays all launches in one call.
"""

import gc
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ipt_tools.console import print_to_stderr

WARMUP_ITERATIONS = 2
MAX_CAUSE_LENGTH = 200
MAX_BLOCK_VARIANTS = 64  # By backbone, shape and gradient mode. Table 2 alone needs the default 8.
# cuDNN's kernel is the only fast one that accepts the additive mask of prompts.
ATTENTION_PRIORITY = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class GraphedFunction:
    """A per-sample function of a batch, captured at its first call and replayed afterwards.

    A graph has fixed shapes, so a short batch is padded. No sample affects another in a ViT, so
    padding changes no output and no gradient. Call it always with autograd on, or always off.

    Args:
        function: Maps batches (B, ...), followed by `parameters`, to one tensor (B, ...).
        vit: The ViT that `function` runs, whose blocks are compiled.
        batch_size: The largest B.
        parameters: The tensors to differentiate, other than the batches.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        vit: Any,
        batch_size: int,
        parameters: Sequence[Tensor] = (),
    ) -> None:
        self.function = function
        self.vit = vit
        self.batch_size = batch_size
        self.parameters = parameters
        self.replay: Callable[..., Tensor] | None = None
        self.awaits_backward = False

    def __call__(self, *batches: Tensor) -> Tensor:
        sample_count = len(batches[0])
        # A replay would overwrite the activations that a pending backward pass needs.
        if self.awaits_backward or sample_count > self.batch_size:
            return self.function(*batches, *self.parameters)

        padded_batches = [pad_batch(batch, self.batch_size) for batch in batches]
        if self.replay is None:
            self.replay = self._capture(padded_batches)
        output = self.replay(*padded_batches, *self.parameters)
        if output.requires_grad:
            self.awaits_backward = True
            output.register_hook(self._finish_backward)
        return output[:sample_count].clone()  # The next replay overwrites `output`.

    def _finish_backward(self, gradient: Tensor) -> None:
        self.awaits_backward = False

    def _capture(self, batches: Sequence[Tensor]) -> Any:
        """Record `function` on inputs shaped like `batches`, as a callable that replays it."""
        buffers = [batch.detach().clone().requires_grad_(batch.requires_grad) for batch in batches]
        # Aliases share the parameters' memory, but keep their gradients off the capture's stream.
        aliases = [nn.Parameter(p.detach(), p.requires_grad) for p in self.parameters]
        gc.collect()  # Frees earlier graphs, which is not allowed during a capture.
        with (
            torch.cuda.device(batches[0].device),
            compile_blocks(self.vit),
            sdpa_kernel(ATTENTION_PRIORITY, set_priority=True),
        ):
            inputs = (*buffers, *aliases)
            return torch.cuda.make_graphed_callables(
                self.function, inputs, WARMUP_ITERATIONS, allow_unused_input=True
            )


def pad_batch(batch: Tensor, batch_size: int) -> Tensor:
    """Append all-zero samples to `batch`, up to `batch_size`."""
    if len(batch) == batch_size:
        return batch
    return torch.cat([batch, batch.new_zeros(batch_size - len(batch), *batch.shape[1:])])


@contextmanager
def compile_blocks(vit: Any) -> Iterator[None]:
    """Run the transformer blocks of `vit` compiled. One compilation serves all of them."""
    compiler_config: Any = torch.compiler.config
    blocks = vit.transformer.resblocks
    for block in blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
    try:
        with compiler_config.patch(recompile_limit=MAX_BLOCK_VARIANTS):
            yield
    finally:
        for block in blocks:
            del block.forward


@cache
def can_compile(device: torch.device) -> bool:
    """Whether `torch.compile` works on `device`. If it does not, print why, once."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(2, device=device))
    except Exception as error:  # The compiler, Triton and the GPU each have their own errors.
        cause = textwrap.shorten(str(error), MAX_CAUSE_LENGTH)
        print_to_stderr(f"torch.compile is unavailable, so the backbone runs eagerly: {cause}")
        return False
    return True
