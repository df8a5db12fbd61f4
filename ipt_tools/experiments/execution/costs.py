"""Estimates of a run's time, and of how many runs fit on this machine at once.

Most are within a factor of three. IPT+ is estimated from its sample count alone, so on a small
subset with a large backbone it can take ten times its estimate, which is then seconds.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import ipt
from ipt_tools.experiments.data.cache import count_vectors
from ipt_tools.experiments.runs import Run
from ipt_tools.machine import count_cores, read_memory_limit

# Operations per second through the backbone: on one thread of an AMD EPYC, and on an RTX 3090.
CPU_FLOPS = {torch.float32: 100e9, torch.bfloat16: 220e9}
GPU_FLOPS = 35e12
DECODING_SECONDS = 1e-3  # Per image. A GPU cannot be faster than its input.

# A step of prototype training on one thread, at the batch size and up to the class count below. It
# grows in proportion to any more classes, and to the square root of any larger batch.
STEP_SECONDS = 2e-3
STEP_SECONDS_PER_EXAMPLE = 2e-4  # For each example prototype that a class has.
STEP_BATCH_SIZE = 32
STEP_CLASS_COUNT = 150

# Other learners on embeddings, per training sample. Joint ones are assumed to be iterative.
EMBEDDING_LEARNER_SECONDS = 1e-4
INTERMEDIATE_LEARNER_SECONDS = 5e-4
JOINT_LEARNER_SECONDS_PER_CLASS = 1e-5

# The cost of training on an image, in forward passes.
PROMPT_PASSES = 3
FINE_TUNING_PASSES = 4

INTERMEDIATE_DIM_RATIO = 1.5  # To the embedding dimension, as in OpenAI's ViTs.

MIN_SECONDS_FOR_POOL = 20  # Less work is finished before worker processes can start.
WORKER_BYTES = 0.7e9  # Of a process that has imported torch and scikit-learn.
WORKER_COPIES = 4  # Of the embeddings: the one that it receives, and three that a learner may make.
MAIN_COPIES = 3  # Its own and, while it sends a task, a contiguous copy and a pickle.
USABLE_MEMORY_FRACTION = 0.75


@dataclass(frozen=True)
class Cost:
    """The work of one run. A `device_type` is that of the backbone, such as "cpu"."""

    run: Run
    learner_seconds: float  # Outside the backbone.
    forward_passes: float = 0  # Of an image through the backbone, in training and testing.
    uncached_images: int = 0  # Whose embeddings many runs share.
    input_bytes: int = 0  # Of the embeddings that it reads.

    def estimate_seconds(self, device_type: str) -> float:
        """The run's seconds, without the shared encoding."""
        return self.learner_seconds + self.forward_passes * self.estimate_pass_seconds(device_type)

    def estimate_pass_seconds(self, device_type: str) -> float:
        """The seconds of one image's forward pass."""
        backbone_spec = self.run.backbone_spec
        if backbone_spec is None:
            return 0
        if device_type == "cpu":
            cpu_flops = CPU_FLOPS[backbone_spec.precision] * torch.get_num_threads()
            return backbone_spec.flops / cpu_flops
        return max(backbone_spec.flops / GPU_FLOPS, DECODING_SECONDS)


def get_batch_key(run: Run) -> Hashable:
    """A key that `run` shares with the runs that have the same inputs."""
    return run.data, run.backbone_spec, run.method.images


def estimate_cost(
    run: Run, phases: list[list[ipt.Label]], dataset_size: tuple[int, int, int], cache_root: Path
) -> Cost:
    """Estimate the work of `run`. `dataset_size` counts classes, training and test samples."""
    class_count, train_count, test_count = dataset_size
    phase_sizes = [len(phase) for phase in phases]
    train_per_class = train_count / class_count
    seconds = estimate_learner_seconds(run, phase_sizes, train_per_class)
    backbone_spec = run.backbone_spec
    if backbone_spec is None:
        file_bytes = run.data.path.stat().st_size if run.data.path else 0
        return Cost(run, seconds, input_bytes=file_bytes)

    passes = count_forward_passes(run, phase_sizes, train_per_class, test_count / class_count)
    image_count = train_count + test_count
    dim_ratio = 1 + INTERMEDIATE_DIM_RATIO if run.method.intermediate else 1
    feature_dim = int(dim_ratio * backbone_spec.embedding_dim)
    input_bytes = torch.float32.itemsize * image_count * feature_dim
    uncached_images = 0
    if run.method.reads_embeddings:
        directory = backbone_spec.get_cache_directory(cache_root, run.data.name)
        if run.method.intermediate:
            directory /= backbone_spec.features_hash
        uncached_images = max(0, image_count - count_vectors(directory))
    return Cost(run, seconds, passes, uncached_images, input_bytes)


def estimate_learner_seconds(run: Run, phase_sizes: Sequence[int], train_per_class: float) -> float:
    """The seconds that `run` spends outside the backbone. `phase_sizes` count classes."""
    method = run.method
    class_count = sum(phase_sizes)
    if config := method.config:
        step_seconds = STEP_SECONDS + STEP_SECONDS_PER_EXAMPLE * config.examples_per_class
        step_seconds *= max(1, class_count / STEP_CLASS_COUNT)
        step_seconds *= math.sqrt(config.batch_size / STEP_BATCH_SIZE)
        return step_seconds * count_prototype_steps(config, phase_sizes, train_per_class)
    sample_count = class_count * train_per_class
    if method.joint:
        return JOINT_LEARNER_SECONDS_PER_CLASS * class_count * sample_count
    if method.intermediate:
        return INTERMEDIATE_LEARNER_SECONDS * sample_count
    return EMBEDDING_LEARNER_SECONDS * sample_count


def count_prototype_steps(
    config: ipt.Config, phase_sizes: Sequence[int], train_per_class: float
) -> int:
    """Count the steps of stage 2 over all phases, including the repeats of small ones (D13)."""
    step_count = 0
    for t, new_count in enumerate(phase_sizes):
        sample_count = round(new_count * train_per_class)
        epoch_size = ipt.compute_epoch_size(sample_count, sum(phase_sizes[:t]), config)
        step_count += config.epochs * math.ceil(epoch_size / config.batch_size)
    return step_count


def count_forward_passes(
    run: Run, phase_sizes: Sequence[int], train_per_class: float, test_per_class: float
) -> float:
    """The backbone's work in `run`, in forward passes of one image."""
    if not run.method.images:
        return 0
    config = run.method.config
    settings = run.method.settings
    passes = 0.0
    for t, new_count in enumerate(phase_sizes):
        old_count = sum(phase_sizes[:t])
        image_count = new_count * train_per_class
        if config:
            passes += PROMPT_PASSES * config.prompt_epochs * image_count
        else:
            image_count += old_count * settings.get("exemplars_per_class", 0)
            passes += FINE_TUNING_PASSES * settings.get("epochs", 1) * image_count
        passes += (old_count + new_count) * test_per_class
    return passes


def count_workers(batch: Sequence[Cost], requested: int | None) -> int:
    """How many runs of `batch` execute at once. Runs on images execute one at a time."""
    if batch[0].run.method.images:
        return 1
    if requested:
        return min(requested, len(batch))
    if sum(cost.learner_seconds for cost in batch) < MIN_SECONDS_FOR_POOL:
        return 1
    input_bytes = max(cost.input_bytes for cost in batch)
    free_bytes = USABLE_MEMORY_FRACTION * read_memory_limit() - MAIN_COPIES * input_bytes
    fitting_count = int(free_bytes // (WORKER_BYTES + WORKER_COPIES * input_bytes))
    return max(1, min(count_cores(), fitting_count, len(batch)))


def estimate_encoding_seconds(
    costs: Iterable[Cost], device_type: str
) -> dict[tuple[str, str], float]:
    """The seconds of the encoding that `costs` need, by dataset and backbone name."""
    seconds_by_key: dict[tuple[str, str], float] = {}
    for cost in costs:
        if cost.uncached_images and cost.run.backbone_spec:
            key = (cost.run.data.name, cost.run.backbone_spec.name)
            seconds = cost.uncached_images * cost.estimate_pass_seconds(device_type)
            seconds_by_key[key] = max(seconds, seconds_by_key.get(key, 0))
    return seconds_by_key


def estimate_training_seconds(
    costs: Iterable[Cost], requested_workers: int | None, device_type: str
) -> float:
    """The wall time of `costs`. Workers divide a batch, down to its longest run."""
    batches = defaultdict(list)
    for cost in costs:
        batches[get_batch_key(cost.run)].append(cost)
    total = 0.0
    for batch in batches.values():
        seconds = [cost.estimate_seconds(device_type) for cost in batch]
        total += max(*seconds, sum(seconds) / count_workers(batch, requested_workers))
    return total


def estimate_wall_seconds(
    costs: Sequence[Cost], requested_workers: int | None, device_type: str
) -> float:
    encoding_seconds = sum(estimate_encoding_seconds(costs, device_type).values())
    return encoding_seconds + estimate_training_seconds(costs, requested_workers, device_type)
