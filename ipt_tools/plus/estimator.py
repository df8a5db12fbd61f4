"""IPT+ with scikit-learn's interface."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from ipt_tools.plus.model import IPTPlus


class IPTPlusClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """IPT+ on embeddings, which it L2-normalizes, scoring on `device`.

    Attributes:
        classes_: The sorted labels.
        model_: The fitted `IPTPlus`. Its labels number the classes in order of first appearance.
    """

    def __init__(self, device: str | None = None) -> None:
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the embeddings `X` (N, D) with the labels `y` (N,) from scratch."""
        return self._fit(X, y, classes=None, reset=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add `X` and `y`. Any call may bring new classes, until one fixes them with `classes`."""
        return self._fit(X, y, classes, reset=not hasattr(self, "model_"))

    def _fit(self, X: Any, y: Any, classes: Any, reset: bool) -> Self:
        X, y = validate_data(self, X, y, reset=reset)
        check_classification_targets(y)
        declared = None if reset else self._declared_classes
        if classes is not None:
            if declared is not None and not np.array_equal(declared, unique_labels(classes)):
                raise ValueError(f"classes={classes!r} differs from an earlier call's {declared!r}")
            declared = unique_labels(classes)
        seen = unique_labels(y) if reset else unique_labels(self.classes_, y)
        if declared is not None and not np.isin(seen, declared).all():
            raise ValueError(f"labels {np.setdiff1d(seen, declared)} are not in classes={declared}")

        indices: dict[Any, int] = {} if reset else dict(self._index_by_label)
        for label in y.tolist():
            indices.setdefault(label, len(indices))
        model = IPTPlus(device=self.device) if reset else self.model_
        model.learn(X, [indices[label] for label in y.tolist()])
        self.model_: IPTPlus = model
        self.classes_: Any = seen if declared is None else declared
        self._declared_classes: Any = declared
        self._index_by_label: dict[Any, int] = indices
        return self

    def predict_proba(self, X: Any) -> Any:
        """The probability (N, C) of each of `classes_` for `X`. A class without samples has 0."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        columns = np.searchsorted(self.classes_, list(self._index_by_label))
        probabilities = np.zeros((len(X), len(self.classes_)))
        probabilities[:, columns] = self.model_.scores(X).double().softmax(dim=1).numpy()
        return probabilities

    def predict(self, X: Any) -> Any:
        """Label each sample in `X` with its most probable class."""
        columns = np.argmax(self.predict_proba(X), axis=1)
        return self.classes_[columns]
