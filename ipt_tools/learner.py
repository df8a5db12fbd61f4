"""The base class of every learner but IPT. docs/api.md describes how to write one."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

import ipt
from ipt import Backbone, Device, Inputs, Label, Progress

__all__ = ["Learner"]


class Learner(ABC):
    """A subclass defines `learn`, `classes`, and `_scores` or `scores`.

    Args:
        backbone: The learner's encoder, if it has one.
        device: By default the backbone's, or else a CUDA GPU if there is one.
        progress: Called with the name of a stage, its completed steps and its total steps.
    """

    def __init__(
        self,
        backbone: Backbone | None = None,
        *,
        device: Device = None,
        progress: Progress | None = None,
    ) -> None:
        self.device = ipt.resolve_device(device, backbone)
        self.progress = progress

    @property
    @abstractmethod
    def classes(self) -> list[Label]:
        """The labels learned so far, in the order of the columns of `scores`."""

    def _scores(self, inputs: Inputs, *args: Any, **options: Any) -> Tensor:
        """Compute `scores`, given at least one input and one learned class."""
        raise NotImplementedError(f"{type(self).__name__} must define _scores or scores")

    def scores(self, inputs: Inputs, **options: Any) -> Tensor:
        """Score `inputs` for each of `classes`. The result (N, C) is in float32 on the CPU."""
        ipt.require(self.classes, ipt.NOT_FITTED_MESSAGE)
        with ipt.use_default_torch_modes():
            if len(ipt.to_indexable(inputs)) == 0:
                return torch.empty(0, len(self.classes))
            return self._scores(inputs, **options).float().cpu()

    def predict(self, inputs: Inputs, **options: Any) -> list[Label]:
        """Label each of `inputs` with the class that scores highest."""
        best_indices = self.scores(inputs, **options).argmax(dim=1)
        classes = self.classes
        return [classes[index] for index in best_indices.tolist()]
