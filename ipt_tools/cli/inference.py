"""The subcommands that only read a model: `predict`, `evaluate` and `info`."""

import csv
import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

import ipt
from ipt_tools.cli.loading import Model, find_image_errors, open_model
from ipt_tools.cli.manifest import Manifest, compute_fingerprints
from ipt_tools.console import print_to_stderr
from ipt_tools.formatting import escape_control_characters, escape_csv, format_table
from ipt_tools.image_directories import find_images, find_images_by_class, normalize_unicode

BATCH_SIZE = 256  # This many images are scored before any of them is printed.
MIN_INLIER_PROBABILITY = 1e-20  # At 0, every class would score 0 and their ranking would be lost.
SCORE_DECIMALS = 4
MAX_CONFUSIONS = 10  # `evaluate` lists at most this many pairs of confused classes.
MIN_SCORES = (0.1, 0.3, 0.5, 0.7, 0.9)  # `evaluate --unknown` reports acceptance at each of these.


def compute_probabilities(model: Model, paths: list[Path]) -> Tensor:
    """The class probabilities (N, C) of `paths`. Those of IPT+ sum to the inlier probability."""
    if isinstance(model, ipt.IPT):
        return (model.config.scale * model.scores(paths)).softmax(dim=1)
    scores, known = model.score_open_set(paths)
    return scores.exp() * known[:, None].clamp(min=MIN_INLIER_PROBABILITY)


class BatchPredictor:
    """Streams images through `compute_scores`. Unreadable ones are reported and skipped."""

    def __init__(self, compute_scores: Callable[[list[Path]], Tensor]) -> None:
        compute_scores([])  # A model that cannot score raises here, before any output.
        self.compute_scores = compute_scores
        self.has_errors = False

    def __call__(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Tensor]]:
        """Yield each readable image in `paths`, with its scores (C,)."""
        for batch in map(list, batched(paths, BATCH_SIZE, strict=False)):
            try:
                scores = self.compute_scores(batch)
            except ValueError:
                errors = find_image_errors(batch)
                for message in errors.values():
                    self.report_error(message)
                batch = [path for path in batch if path not in errors]
                scores = self.compute_scores(batch)
            yield from zip(batch, scores, strict=True)

    def expand_directories(self, paths: Sequence[Path]) -> Iterator[Path]:
        """Yield `paths`, with each directory replaced by its images at any depth."""
        for path in paths:
            image_path = None
            try:
                for image_path in find_images(path) if path.is_dir() else [path]:
                    yield image_path
                if image_path is None:
                    self.report_error(f"the directory {path} has no images")
            except OSError as error:
                self.report_error(f"the rest of {path} was not read: {error}")

    def report_error(self, message: str) -> None:
        self.has_errors = True
        print_to_stderr(f"error: {message}")


@dataclass(frozen=True)
class Prediction:
    file: str
    label: ipt.Label  # Empty if the score is below --min-score.
    score: float


def run_predict(args: Namespace) -> int:
    model = open_model(args)
    predictor = BatchPredictor(partial(compute_probabilities, model))
    predictions = iter_predictions(predictor, model.classes, args)
    if args.json:
        print_json(predictions)
    elif args.csv:
        print_csv(predictions)
    else:
        print_tsv(predictions)
    return int(predictor.has_errors)


def iter_predictions(
    predictor: BatchPredictor, classes: list[ipt.Label], args: Namespace
) -> Iterator[Prediction]:
    """Yield the `args.top` most probable `classes` of each image in `args.paths`."""
    results = predictor(predictor.expand_directories(args.paths))
    # On a terminal, the output itself shows the progress.
    for path, probabilities in tqdm(results, disable=sys.stdout.isatty() or None, leave=False):
        top = probabilities.topk(min(args.top, len(classes)))
        for probability, index in zip(top.values.tolist(), top.indices.tolist(), strict=True):
            score = round(probability, SCORE_DECIMALS)
            yield Prediction(str(path), classes[index] if score >= args.min_score else "", score)


def print_tsv(predictions: Iterable[Prediction]) -> None:
    for row in predictions:
        label = escape_control_characters(str(row.label))
        print(
            escape_control_characters(row.file), label, f"{row.score:.{SCORE_DECIMALS}f}", sep="\t"
        )


def print_csv(predictions: Iterable[Prediction]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(["file", "label", "score"])
    for row in predictions:
        label = escape_csv(row.label) if isinstance(row.label, str) else row.label
        writer.writerow([escape_csv(row.file), label, f"{row.score:.{SCORE_DECIMALS}f}"])


def print_json(predictions: Iterable[Prediction]) -> None:
    """Print `predictions` as one JSON array, streaming its items."""
    separator = "["
    for row in predictions:
        print(separator, json.dumps(vars(row)))
        separator = ","
    print("[]" if separator == "[" else "]")


def run_evaluate(args: Namespace) -> int:
    paths_by_class = find_images_by_class(args.directory, skip_empty=True)
    expected = {path: name for name, paths in paths_by_class.items() for path in paths}
    unknown_paths = find_unknown_images(args.unknown, expected) if args.unknown else []
    model = open_model(args)
    names = [normalize_unicode(str(label)) for label in model.classes]
    unlearned = sorted(paths_by_class.keys() - set(names))
    ipt.require(not unlearned, f"{args.directory} has classes that {args.model} lacks: {unlearned}")
    if args.unknown and isinstance(model, ipt.IPT):
        raise ValueError(f"--unknown needs IPT+, but {args.model} is IPT, which rejects no image")

    predictor = BatchPredictor(
        partial(compute_probabilities, model) if args.unknown else model.scores
    )
    predicted, known_scores = classify_images(predictor, names, expected)
    print_accuracy(Counter((expected[path], name) for path, name in predicted.items()))
    if args.unknown:
        _, unknown_scores = classify_images(predictor, names, unknown_paths)
        print_acceptance(known_scores, unknown_scores)
        if overlap := count_training_images(model, unknown_paths):
            print(f"\nUnknown images that are training images: {overlap} of {len(unknown_paths)}.")
    if overlap := count_training_images(model, predicted):
        print(f"\nTest images that are also training images: {overlap} of {len(predicted)}.")
    return int(predictor.has_errors)


def classify_images(
    predictor: BatchPredictor, names: list[str], paths: Collection[Path]
) -> tuple[dict[Path, str], list[float]]:
    """Map each readable one of `paths` to its top class in `names`, and list those top scores."""
    predicted = {}
    top_scores = []
    for path, scores in tqdm(predictor(paths), total=len(paths), leave=False, disable=None):
        predicted[path] = names[int(scores.argmax())]
        top_scores.append(float(scores.max()))
    return predicted, top_scores


def find_unknown_images(directory: Path, test_paths: Iterable[Path]) -> list[Path]:
    """List the images at any depth in the `directory` of --unknown. None may be a test image."""
    ipt.require(directory.is_dir(), f"--unknown {directory} is not a directory")
    paths = list(find_images(directory))
    ipt.require(paths, f"--unknown {directory} has no images")
    if shared := set(map(Path.resolve, paths)) & set(map(Path.resolve, test_paths)):
        raise ValueError(f"--unknown {directory} and the test classes both have {min(shared)}")
    return paths


def print_acceptance(known_scores: list[float], unknown_scores: list[float]) -> None:
    """Print how many images of each kind `ipt predict` would label, at each of `MIN_SCORES`."""
    rows = [["--min-score", "Known images accepted", "Unknown images accepted"]]
    for min_score in MIN_SCORES:
        row = [str(min_score)]
        for scores in known_scores, unknown_scores:
            count = sum(round(score, SCORE_DECIMALS) >= min_score for score in scores)
            row.append(f"{count}/{len(scores)} ({count / len(scores):.1%})" if scores else "n/a")
        rows.append(row)
    print("\n" + format_table(rows))


def print_accuracy(confusion: Counter[tuple[str, str]]) -> None:
    """Print accuracies and frequent errors. `confusion` counts (expected, predicted) pairs."""
    totals = Counter(expected for expected, _ in confusion.elements())
    counts = [(name, confusion[name, name], total) for name, total in totals.items()]
    if counts:
        counts.append(("(all)", sum(correct for _, correct, _ in counts), totals.total()))
    rows = [[name, f"{correct}/{n}", f"{100 * correct / n:.1f}%"] for name, correct, n in counts]
    print(format_table([["Class", "Correct", "Accuracy"], *rows]))
    errors = [[*pair, str(count)] for pair, count in confusion.most_common() if pair[0] != pair[1]]
    if errors:
        print("\n" + format_table([["Class", "Predicted as", "Count"], *errors[:MAX_CONFUSIONS]]))


def count_training_images(model: Model, paths: Iterable[Path]) -> int:
    """Count the `paths` whose pixels are in the manifest of `model`, under any class."""
    manifest = Manifest(model.notes, model.state_dict())
    if not manifest.entries:
        return 0
    images = manifest.identify_images(paths).values()
    learned = {key for entry in manifest.entries.values() for key in entry.pixel_hashes}
    return sum(image.pixel_hash in learned for image in images)


def run_info(args: Namespace) -> None:
    """Describe `args.model` from the file alone, without loading its backbone."""
    contents = ipt.read_model_file(args.model)
    state = contents["state"]
    backbone = "none: it takes embeddings"
    if metadata := contents["backbone"]:
        backbone = f"{metadata['name']}, {metadata['weights']}, SHA-256 {metadata['sha256'][:16]}"
    rows = [
        ["method", contents["kind"]],
        ["format", str(contents["format"])],
        ["size", f"{args.model.stat().st_size:,} bytes"],
        ["backbone", backbone],
    ]
    if "config" in state:
        rows.append(["settings", ", ".join(f"{k}={v}" for k, v in state["config"].items())])
    if saved := state.get("memory"):
        has_intermediate = saved["means"].shape[1] > saved["names"].shape[1]
        rows.append(["features", "final and intermediate" if has_intermediate else "final only"])
    fingerprints = compute_fingerprints(state)
    print(format_table([*rows, ["classes", str(len(fingerprints))]]))

    entries = Manifest(state["notes"], state).entries
    rows = [["Class", "Images"]]
    for label, fingerprint in fingerprints.items():
        # IPT does not count its samples, so only the manifest has their number.
        recorded_count = len(entries[label].pixel_hashes) if label in entries else "unknown"
        rows.append([str(label), str(fingerprint.count or recorded_count)])
    if fingerprints:
        print("\n" + format_table(rows))
