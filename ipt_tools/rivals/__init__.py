"""The fine-tuning baselines, which train a copy of CLIP's image encoder. See docs/rivals.md."""

from typing import Any

from .base import FineTuningBaseline, Settings
from .bic import BiC
from .dytox import DyTox
from .fine_tuning import FineTuning
from .icarl import ICaRL
from .ucir import UCIR

BASELINES: dict[str, type[FineTuningBaseline[Any]]] = {
    "Fine-tuning": FineTuning,
    "iCaRL": ICaRL,
    "UCIR": UCIR,
    "BiC": BiC,
    "DyTox": DyTox,
}

__all__ = ["BASELINES", "UCIR", "BiC", "DyTox", "FineTuning", "ICaRL", "Settings"]
