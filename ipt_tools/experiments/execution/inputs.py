"""What a run reads: its dataset, the dataset's embeddings, and the metadata for its record."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import ipt
from ipt_tools.class_names import build_text_prompt
from ipt_tools.experiments.data.backbones import BackboneSpec
from ipt_tools.experiments.data.cache import Array, hash_samples
from ipt_tools.experiments.data.custom_datasets import load_custom_dataset
from ipt_tools.experiments.data.datasets import CUSTOM_DATASET, Dataset
from ipt_tools.experiments.data.embeddings import ImageEncoder, embed_texts
from ipt_tools.experiments.data.published_datasets import PUBLISHED_DATASETS
from ipt_tools.experiments.methods import Method
from ipt_tools.experiments.runs import DatasetSpec, Run
from ipt_tools.hashing import hash_array, hash_value

# The fields of `DatasetMetadata` that have another key in a record.
RECORD_KEYS = {
    "class_count": "classes",
    "train_count": "train",
    "test_count": "test",
    "is_full_size": "whole",
    "embedding_dim": "width",
}


@dataclass(frozen=True)
class DatasetMetadata:
    """What records and captions report about a dataset.

    Records store these fields, so a new one needs a default.

    Attributes:
        key: A digest of the samples, labels and class names.
        is_full_size: Whether the dataset is neither a subsample nor a subset.
        caveat: How this copy differs from the published dataset, or "".
        embedding_dim: The dimension if the dataset is an embeddings file, or else None.
        untested: The number of classes without a test sample.
        test_in_train: The number of test samples that are also training samples.
        in_two_classes: The number of distinct samples that have more than one label.
        held_out: How the test split was held out of the training data, or "" if it was not.
        held_out_groups: The names of the groups that were held out.
    """

    key: str
    class_count: int
    train_count: int
    test_count: int
    is_full_size: bool
    caveat: str
    embedding_dim: int | None
    untested: int
    test_in_train: int
    in_two_classes: int
    held_out: str = ""
    held_out_groups: tuple[str, ...] = ()

    def serialize(self) -> dict[str, Any]:
        return {RECORD_KEYS.get(name, name): value for name, value in vars(self).items()}

    @classmethod
    def deserialize(cls, saved: Mapping[str, Any]) -> DatasetMetadata:
        names_by_key = {key: name for name, key in RECORD_KEYS.items()}
        values = {names_by_key.get(key, key): value for key, value in saved.items()}
        values["held_out_groups"] = tuple(values.get("held_out_groups", ()))  # JSON gives a list.
        return cls(**values)


@dataclass(frozen=True)
class Inputs:
    """All that the runs on one dataset and one backbone pass to their learners."""

    train: ipt.Split
    test: ipt.Split
    text: Mapping[ipt.Label, Any] | None  # The text embeddings of the class names.
    intermediate_dim: int  # The number of intermediate-layer features after each embedding.

    def select_for(self, method: Method) -> Inputs:
        """Drop the features and text embeddings that `method` does not read."""
        keeps_all_features = method.intermediate or self.intermediate_dim == 0
        features = slice(None) if keeps_all_features else slice(-self.intermediate_dim)

        def select_features(split: ipt.Split) -> ipt.Split:
            if not method.images:
                return replace(split, inputs=np.asarray(split.inputs)[:, features])
            if not method.reads_embeddings:
                return replace(split, embeddings=None)
            return replace(split, embeddings=np.asarray(split.embeddings)[:, features])

        return Inputs(
            train=select_features(self.train),
            test=select_features(self.test),
            text=self.text if method.names else None,
            intermediate_dim=self.intermediate_dim if method.intermediate else 0,
        )


class Loader:
    """Reads the datasets of one command from `data_root`, each only once."""

    def __init__(self, data_root: Path, cache_root: Path) -> None:
        self.data_root = data_root
        self.cache_root = cache_root
        self._datasets: dict[DatasetSpec, Dataset | Exception] = {}
        self._classes: dict[DatasetSpec, list[ipt.Label]] = {}
        self._metadata: dict[DatasetSpec, DatasetMetadata] = {}

    def get_dataset(self, spec: DatasetSpec, download: bool = False) -> Dataset:
        """Load the dataset of `spec` once. An error is cached too, as it can take minutes."""
        outcome = self._datasets.get(spec)
        if outcome is None or (download and isinstance(outcome, Exception)):
            try:
                outcome = load_dataset(spec, self.data_root, download)
            except (OSError, ValueError) as error:
                outcome = error
            self._datasets[spec] = outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def find_error(self, spec: DatasetSpec) -> Exception | None:
        """The error that loading `spec` raises, if any."""
        try:
            self.get_dataset(spec)
        except (OSError, ValueError) as error:
            return error
        return None

    def list_classes(self, spec: DatasetSpec) -> list[ipt.Label]:
        """The sorted labels of `spec`. They are cached, since each run needs them."""
        if spec not in self._classes:
            self._classes[spec] = self.get_dataset(spec).classes
        return self._classes[spec]

    def get_metadata(self, spec: DatasetSpec) -> DatasetMetadata:
        """The metadata of `spec`. The first call hashes every sample, except cached files."""
        if spec not in self._metadata:
            keys = [key for chunk in self._hash_samples(spec) for key in chunk]
            self._metadata[spec] = compute_dataset_metadata(spec, self.get_dataset(spec), keys)
        return self._metadata[spec]

    def load_inputs(self, runs: Sequence[Run]) -> Inputs:
        """Load the shared inputs of one batch's `runs`, downloading and encoding as needed."""
        spec = runs[0].data
        backbone_spec = runs[0].backbone_spec
        methods = [run.method for run in runs]
        dataset = self.get_dataset(spec, download=True)
        if backbone_spec is None:
            return Inputs(dataset.train, dataset.test, dataset.text, intermediate_dim=0)

        text = None
        if dataset.names and any(method.names for method in methods):
            text = self._embed_names(dataset.names, backbone_spec)
        if not any(method.reads_embeddings for method in methods):
            return Inputs(dataset.train, dataset.test, text, intermediate_dim=0)

        directory = backbone_spec.get_cache_directory(self.cache_root, spec.name)
        intermediate = any(method.intermediate for method in methods)
        with ImageEncoder(backbone_spec, list_samples(dataset)) as image_encoder:
            x = image_encoder.embed(self._hash_samples(spec), directory, intermediate)
        train_x, test_x = np.split(x, [len(dataset.train.labels)])
        if methods[0].images:
            train = replace(dataset.train, embeddings=train_x)
            test = replace(dataset.test, embeddings=test_x)
        else:
            train = replace(dataset.train, inputs=train_x)
            test = replace(dataset.test, inputs=test_x)
        return Inputs(train, test, text, intermediate_dim=x.shape[1] - backbone_spec.embedding_dim)

    def _hash_samples(self, spec: DatasetSpec) -> Iterator[list[str]]:
        samples = list_samples(self.get_dataset(spec))
        return hash_samples(samples, self.cache_root / "digests" / spec.name)

    def _embed_names(
        self, names: Mapping[ipt.Label, str], backbone_spec: BackboneSpec
    ) -> dict[ipt.Label, Array]:
        prompts = [build_text_prompt(name) for name in names.values()]
        directory = backbone_spec.get_cache_directory(self.cache_root, "names")
        return dict(zip(names, embed_texts(backbone_spec, prompts, directory), strict=True))


def load_dataset(spec: DatasetSpec, root: Path, download: bool) -> Dataset:
    """Load the dataset of `spec`, and apply its subsampling and its hold-out split.

    A published dataset is read from the data root `root`, and fetched only if `download` is true.
    """
    if spec.path:
        published_names = (
            () if spec.name == CUSTOM_DATASET else PUBLISHED_DATASETS[spec.name].list_class_names()
        )
        dataset = load_custom_dataset(spec.path, spec.held_out, published_names)
    else:
        dataset = PUBLISHED_DATASETS[spec.name].load(root, download)
    return dataset.subsample(
        spec.classes, spec.per_class, spec.test_per_class, spec.held_out, spec.group_depth
    )


def list_samples(dataset: Dataset) -> list[Any]:
    """The training samples of `dataset`, followed by its test samples."""
    return [*dataset.train.inputs, *dataset.test.inputs]


def compute_dataset_metadata(
    spec: DatasetSpec, dataset: Dataset, sample_keys: list[str]
) -> DatasetMetadata:
    """Hash `dataset`, which was loaded from `spec`, and count its samples and duplicates.

    `sample_keys` has the content digest of each training sample, and then of each test sample.
    """
    class_count, train_count, test_count = dataset.size
    labels = [*dataset.train.labels, *dataset.test.labels]
    labels_by_key = defaultdict(set)
    for key, label in zip(sample_keys, labels, strict=True):
        labels_by_key[key].add(label)
    train_keys = set(sample_keys[:train_count])

    prompts = [build_text_prompt(name) for name in (dataset.names or {}).values()]
    text_keys = []
    for label, embedding in (dataset.text or {}).items():
        text_keys.append([label, hash_array(np.asarray(embedding))])
    first_sample = dataset.train.inputs[0]
    return DatasetMetadata(
        key=hash_value([sample_keys, labels, train_count, prompts, text_keys]),
        class_count=class_count,
        train_count=train_count,
        test_count=test_count,
        is_full_size=not spec.is_subsampled
        and (spec.name == CUSTOM_DATASET or PUBLISHED_DATASETS[spec.name].is_full_size(dataset)),
        caveat=dataset.caveat,
        embedding_dim=len(first_sample) if isinstance(first_sample, np.ndarray) else None,
        untested=len(dataset.untested_classes),
        test_in_train=sum(key in train_keys for key in sample_keys[train_count:]),
        in_two_classes=sum(len(key_labels) > 1 for key_labels in labels_by_key.values()),
        held_out=dataset.held_out,
        held_out_groups=dataset.held_out_groups,
    )
