"""A backbone that keeps a CUDA GPU busy, for the built-in methods of the experiments."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import Any, override

import numpy as np
from PIL import Image
from torch import Tensor
from torch.func import functional_call

from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.acceleration.graphs import GraphedFunction, can_compile
from ipt_tools.acceleration.preprocessing import ImageLoader, Pixels, load_image
from ipt_tools.acceleration.resize import enlarge_crops
from ipt_tools.machine import count_cores
from ipt_tools.processes import ProcessPool
from ipt_tools.rivals.images import RandomCrop, load_source
from ipt_tools.rivals.network import Network

MAX_DECODING_PROCESSES = 16  # More would outrun the main process, which receives their pixels.
IMAGES_PER_TASK = 8
PREFETCH_IMAGES = 512
SMALL_FRACTION = 0.5  # An image is small if its side is at most this fraction of the input's.


@contextmanager
def accelerate_backbone(backbone: FastBackbone) -> Iterator[FastBackbone]:
    """Yield a `CudaBackbone` that wraps `backbone`, or `backbone` if not on CUDA."""
    if backbone.device.type != "cuda":
        yield backbone
        return
    with ProcessPool(min(count_cores(), MAX_DECODING_PROCESSES)) as pool:
        accelerated = CudaBackbone(backbone, pool)
        try:
            yield accelerated
        finally:  # Graphs lie in reference cycles, which would keep their GPU memory.
            accelerated.prompt_graphs.clear()
            gc.collect()


class CudaBackbone(FastBackbone):
    """Decodes in the processes of `pool`, resizes small images on the GPU, and replays graphs."""

    def __init__(self, backbone: FastBackbone, pool: ProcessPool) -> None:
        vars(self).update(vars(backbone))
        self.pool = pool
        self.prompt_graphs: dict[tuple[Any, ...], Callable[..., Tensor]] = {}
        self.prompt_batch_sizes: dict[tuple[Any, ...], int] = {}

    # ---- Graphs ----

    def capture_function(
        self, function: Callable[..., Tensor], batch_size: int
    ) -> Callable[..., Tensor]:
        """Speed up `function`, which runs this backbone on batches of up to `batch_size`."""
        if self.vit is None or not can_compile(self.device):
            return function
        return GraphedFunction(function, self.vit, batch_size)

    def capture_network(self, network: Network, batch_size: int) -> Callable[[Tensor], Tensor]:
        """Speed up the forward pass of `network`, until its parameters are replaced."""
        if not can_compile(self.device):
            return network
        parameters = dict(network.named_parameters())

        def forward(pixels: Tensor, *values: Tensor) -> Any:
            return functional_call(network, dict(zip(parameters, values, strict=True)), pixels)

        return GraphedFunction(forward, network.tower, batch_size, list(parameters.values()))

    @override
    def features(self, pixels: Tensor, prompts: Tensor | None = None, offset: float = 0) -> Tensor:
        """Replay a graph if `prompts` are in training, and otherwise run eagerly."""
        if prompts is None or not prompts.requires_grad:
            return super().features(pixels, prompts, offset)
        key = (prompts.shape[1:], offset)
        # A small first phase may have a smaller batch than later ones.
        if key not in self.prompt_graphs or len(pixels) > self.prompt_batch_sizes[key]:
            self.prompt_batch_sizes[key] = len(pixels)
            function = partial(super().features, offset=offset)
            self.prompt_graphs[key] = self.capture_function(function, len(pixels))
        return self.prompt_graphs[key](pixels, prompts)

    # ---- Image loading ----

    @override
    def batches(
        self,
        images: Any,
        batch_size: int | None = None,
        load: ImageLoader = load_image,
    ) -> Iterator[Tensor]:
        """Yield the pixels (B, 3, height, width) of `images`, as `Backbone.batches` does."""
        if load not in (load_image, load_source) or not self._are_small_squares(images):
            yield from super().batches(images, batch_size, load)
            return
        for sources in batched(images, batch_size or self.batch_size, strict=False):
            yield self._enlarge_on_device(sources)

    @override
    def _map_chunks(
        self, preprocess: Callable[[Any], list[Pixels]], images: Any, batch_size: int
    ) -> Iterator[list[Pixels]]:
        tasks = batched(images, IMAGES_PER_TASK, strict=False)
        return self.pool.map(preprocess, tasks, buffersize=PREFETCH_IMAGES // IMAGES_PER_TASK)

    def _are_small_squares(self, sources: Sequence[Any]) -> bool:
        """Whether `sources` are all in memory, square, small and of one size."""
        sizes = {get_size_in_memory(source) for source in sources}
        if len(sizes) != 1 or None in sizes or "bicubic" not in self.identity["pixels"]:
            return False
        width, height = sizes.pop()
        input_height, input_width = self.identity["image_size"]
        are_both_square = width == height and input_width == input_height
        return bool(are_both_square and width <= SMALL_FRACTION * input_width)

    def _enlarge_on_device(self, sources: Sequence[Any]) -> Tensor:
        """Crop, resize and normalize `sources`, which `_are_small_squares` has accepted."""
        images = []
        boxes = []
        for source in sources:
            if isinstance(source, RandomCrop):
                image = load_source(source.source)
                left, top, right, bottom = source.compute_box(image.size)
                if source.is_flipped:
                    left, right = right, left
                box = (left, top, right, bottom)
            else:
                image = load_source(source)
                box = (0, 0, *image.size)
            images.append(image)
            boxes.append(box)
        pixels = self._copy_to_device(np.stack(images)).permute(0, 3, 1, 2).float()
        device_boxes = self._copy_to_device(np.array(boxes, dtype=np.float32))
        crops = enlarge_crops(pixels, device_boxes, self.identity["image_size"][0])
        mean, std = self.normalization
        return crops.sub_(mean).div_(std)


def get_size_in_memory(source: Any) -> Any:
    """The width and height of a PIL image, an exemplar or a crop's source, else None."""
    if isinstance(source, RandomCrop):
        return get_size_in_memory(source.source)
    if isinstance(source, np.ndarray):
        return source.shape[1], source.shape[0]
    return source.size if isinstance(source, Image.Image) else None
