"""`FastBackbone`: `ipt.Backbone` with faster loading, preprocessing and encoders, on any device."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import batched
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy import open_clip

import ipt
from ipt_tools.acceleration.preprocessing import ImageLoader, Pixels, load_image, preprocess_images
from ipt_tools.acceleration.vit import run_vit_body, run_vit_head
from ipt_tools.load_errors import explain_load_errors

MAX_8_BIT_VALUE = 255
RANDOM_INITIALIZERS = ("normal_", "uniform_", "kaiming_uniform_")


class FastBackbone(ipt.Backbone):
    """Takes the arguments of `ipt.Backbone`, and gives its embeddings within rounding."""

    def __init__(
        self, name: str = "ViT-B-16", weights: ipt.File = "openai", **options: Any
    ) -> None:
        with explain_load_errors(name, weights), SkipInitialization():
            super().__init__(name, weights, **options)
        with ipt.use_default_torch_modes():
            # Autocast would otherwise cast the weight matrices again for each batch.
            for key, parameter in self.clip.visual.named_parameters():
                if key.endswith("weight") and parameter.ndim == 2:
                    parameter.data = parameter.data.to(self.precision)

    @staticmethod
    def wrap(backbone: ipt.Backbone) -> FastBackbone:
        """Give any `backbone` this class's methods. The weights are shared, and not modified."""
        if isinstance(backbone, FastBackbone):
            return backbone
        wrapper = object.__new__(FastBackbone)
        vars(wrapper).update(vars(backbone))
        return wrapper

    # ---- Encoders ----

    @override
    def features(self, pixels: Tensor, prompts: Tensor | None = None, offset: float = 0) -> Tensor:
        if self.vit is None:
            return super().features(pixels, prompts)
        with self.autocast():
            tokens, mask = run_vit_body(self.vit, pixels, prompts, offset)
            return run_vit_head(self.vit, tokens, mask).float()

    @override
    def _encode_tokens(self, tokens: Tensor) -> Any:
        """Drop the padding after the longest text, which a causal encoder never reads."""
        clip = self.clip
        if not has_plain_text_encoder(clip):
            return super()._encode_tokens(tokens)
        end_indices = tokens.argmax(dim=1)  # The end token has the highest id.
        length = int(end_indices.max()) + 1
        x = clip.token_embedding(tokens[:, :length]) + clip.positional_embedding[:length]
        x = clip.transformer(x, attn_mask=clip.attn_mask[:length, :length])  # (B, length, W)
        return clip.ln_final(x[range(len(x)), end_indices]) @ clip.text_projection

    # ---- Preprocessing ----

    @cached_property
    def resize_steps(self) -> list[Any]:
        """The steps of open_clip's transform that come before its conversion to a tensor."""
        *steps, _to_rgb, _to_tensor, _normalize = self.transform.transforms
        return list(steps)

    @cached_property
    def normalization(self) -> Tensor:
        """The mean and the standard deviation (2, 3, 1, 1) of each channel, in 8-bit levels."""
        step = self.transform.transforms[-1]
        values = torch.tensor([step.mean, step.std], dtype=torch.float32, device=self.device)
        return MAX_8_BIT_VALUE * values.view(2, 3, 1, 1)

    @override
    def batches(
        self, images: Any, batch_size: int | None = None, load: ImageLoader = load_image
    ) -> Iterator[Tensor]:
        """As in `ipt.Backbone`. `load` turns each of `images` into a PIL image."""
        batch_size = batch_size or self.batch_size
        preprocess = partial(preprocess_images, load, self.resize_steps)
        chunks = self._map_chunks(preprocess, ipt.to_indexable(images), batch_size)
        arrays = (*chunk for chunk in chunks)
        for batch in batched(arrays, batch_size, strict=False):
            yield self._normalize_pixels(np.stack(batch))

    def _map_chunks(
        self, preprocess: Callable[[Any], list[Pixels]], images: Any, batch_size: int
    ) -> Iterator[list[Pixels]]:
        """Yield `preprocess` of consecutive chunks of `images`, computed ahead on threads.

        Processes would be faster, but they break a script that has no main guard.
        """
        thread_count = min(ipt.MAX_DECODING_THREADS, os.process_cpu_count() or 1)
        chunk_size = math.ceil(batch_size / thread_count)
        chunks = (images[start : start + chunk_size] for start in range(0, len(images), chunk_size))
        buffer_size = ipt.PREFETCH_BATCHES * thread_count
        with ThreadPoolExecutor(thread_count) as threads:
            yield from threads.map(preprocess, chunks, buffersize=buffer_size)

    def _normalize_pixels(self, batch: Pixels) -> Tensor:
        """Convert `batch` (B, height, width, 3) to the encoder's input, on the device."""
        mean, std = self.normalization
        if self.device.type == "cpu":  # In torch, its threads would spin on the cores that decode.
            values = batch.transpose(0, 3, 1, 2).astype(np.float32, order="C")
            values -= mean.numpy()
            values /= std.numpy()
            return torch.from_numpy(values)
        pixels = self._copy_to_device(batch).permute(0, 3, 1, 2).contiguous().float()
        return pixels.sub_(mean).div_(std)

    def _copy_to_device(self, array: NDArray[Any]) -> Tensor:
        """Copy `array` to the device. The host does not wait for a CUDA GPU."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)  # An asynchronous copy could read memory after it is freed.


class SkipInitialization(torch.overrides.TorchFunctionMode):
    """Skips the random initialization of weights, which takes seconds and is then overwritten."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in RANDOM_INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def has_plain_text_encoder(clip: Any) -> bool:
    """Whether the text encoder of `clip` is causal and is read at the end token, as OpenAI's is."""
    return (
        type(clip) is open_clip.CLIP
        and clip.attn_mask is not None
        and clip.text_pool_type == "argmax"
        and isinstance(clip.text_projection, Tensor)
    )
