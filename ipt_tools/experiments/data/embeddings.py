"""The embeddings of images and text prompts. Each is computed once, and then read from a cache."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import ipt
from ipt_tools.acceleration.cuda_backbone import CudaBackbone, accelerate_backbone
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.experiments.data.backbones import BackboneSpec, load_backbone
from ipt_tools.experiments.data.cache import Array, ShardCache
from ipt_tools.hashing import hash_value
from ipt_tools.locks import hold_lock
from ipt_tools.plus.features import extract_features

SHARD_SECONDS = 30  # Of encoding between two writes to the cache: the most that a kill can lose.
MIN_IMAGES_TO_ACCELERATE = 5000  # Below this, start-up and compilation cost more than they save.
EMBEDDING_TOLERANCE = 0.05  # In bfloat16, an embedding varies a little with the batch size.


class ImageEncoder(ExitStack):
    """Encodes `images` through the cache. Use it in a `with` block, which ends its workers.

    The backbone loads when it is first needed, so a complete cache loads none.
    """

    def __init__(self, backbone_spec: BackboneSpec, images: Sequence[Any]) -> None:
        super().__init__()
        self.backbone_spec = backbone_spec
        self.images = images

    @cached_property
    def backbone(self) -> FastBackbone:
        backbone = load_backbone(self.backbone_spec)
        if not self.backbone_spec.accelerate or len(self.images) < MIN_IMAGES_TO_ACCELERATE:
            return backbone
        return self.enter_context(accelerate_backbone(backbone))

    @cached_property
    def feature_function(self) -> Callable[[Tensor], Tensor]:
        """From pixels to IPT+'s concatenated features, which cost no more than the embedding."""
        function = partial(extract_features, self.backbone)
        if isinstance(self.backbone, CudaBackbone):
            return self.backbone.capture_function(function, self.backbone.batch_size)
        return function

    def embed(self, key_chunks: Iterable[list[str]], directory: Path, intermediate: bool) -> Array:
        """Each image's L2-normalized embedding, followed by any `intermediate` features.

        `key_chunks` yields the content hashes of the images. `directory` is their cache.
        """
        title = f"encoding with {self.backbone_spec.name}"
        # Each version of features.py has a subdirectory. The embedding may come from any of them.
        output_directory = directory / self.backbone_spec.features_hash
        cache = ShardCache(output_directory if intermediate else directory)
        keys: list[str] = []
        is_locked = False
        with (
            tqdm(total=len(self.images), desc=title, leave=False, delay=1, disable=None) as bar,
            ExitStack() as lock_stack,
        ):
            for chunk in key_chunks:
                if not is_locked and any(key not in cache.vectors for key in chunk):
                    # Only a writer locks. Another job waits here, and then finds this one's shards.
                    directory.mkdir(parents=True, exist_ok=True)
                    lock_stack.enter_context(hold_lock(directory / "lock", title))
                    is_locked = True
                    cache = ShardCache(cache.directory)
                images = zip(chunk, self.images[len(keys) : len(keys) + len(chunk)], strict=True)
                missing_images = {key: image for key, image in images if key not in cache.vectors}
                bar.update(len(chunk) - len(missing_images))
                if missing_images:
                    for shard_keys, features in self._encode_shards(missing_images, bar):
                        cache.add(shard_keys, features, output_directory)
                keys += chunk
        feature_dim = None if intermediate else self.backbone_spec.embedding_dim
        return np.stack([cache.vectors[key][:feature_dim] for key in keys])

    def _encode_shards(
        self, images: dict[str, Any], bar: Any
    ) -> Iterator[tuple[list[str], Tensor]]:
        """Yield the keys of `images` and their features, one shard at a time, and advance `bar`."""
        keys = list(images)
        batches = []
        saved_count = 0
        encoded_count = 0
        last_save_time = time.monotonic()
        for pixels in self.backbone.batches(list(images.values())):
            batches.append(self.feature_function(pixels))
            if encoded_count == 0:
                check_embedding(self.backbone, pixels[:1], batches[0][:1])
            encoded_count += len(pixels)
            bar.update(len(pixels))
            if encoded_count == len(keys) or time.monotonic() - last_save_time >= SHARD_SECONDS:
                yield keys[saved_count:encoded_count], torch.cat(batches).cpu()
                batches.clear()
                saved_count = encoded_count
                last_save_time = time.monotonic()


def check_embedding(backbone: ipt.Backbone, pixels: Tensor, features: Tensor) -> None:
    """Raise ValueError unless `features` begin with the embeddings of `pixels`.

    Otherwise an edit to features.py would change other methods' results, and no record show it.
    """
    embeddings = F.normalize(backbone.features(pixels))
    distance = torch.dist(features[:, : embeddings.shape[1]], embeddings)
    if distance > EMBEDDING_TOLERANCE:
        raise ValueError("IPT+'s features must begin with the embedding, which every method reads")


def embed_texts(backbone_spec: BackboneSpec, texts: Sequence[str], directory: Path) -> Array:
    """Embed `texts` as (N, D), through the cache in `directory`."""
    cache = ShardCache(directory)
    keys = [hash_value(text) for text in texts]
    pairs = zip(keys, texts, strict=True)
    missing_texts = {key: text for key, text in pairs if key not in cache.vectors}
    if missing_texts:
        embeddings = load_backbone(backbone_spec).encode_text(list(missing_texts.values()))
        cache.add(list(missing_texts), embeddings)
    return np.stack([cache.vectors[key] for key in keys])
