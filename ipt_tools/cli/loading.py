"""Open or create the model that the command-line arguments name."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import ipt
from ipt_tools.acceleration.fast_backbone import FastBackbone
from ipt_tools.acceleration.preprocessing import load_image
from ipt_tools.plus.model import IPTPlus, load

type Model = ipt.IPT | IPTPlus

DEFAULT_BACKBONE = "ViT-B-16"
DEFAULT_WEIGHTS = "openai"


def open_model(args: Namespace, require_backbone: bool = True) -> Model:
    """Load the model at `args.model`, with its backbone's weights from `args.weights` if given."""
    no_backbone_message = f"{args.model} was trained on embeddings, so it cannot encode images"
    backbone = None
    if args.weights:
        metadata = ipt.read_model_file(args.model)["backbone"]
        ipt.require(metadata, no_backbone_message)
        arguments = ipt.get_backbone_arguments(metadata) | {"weights": args.weights}
        backbone = FastBackbone(**arguments, device=args.device)
    model = load(args.model, backbone, device=args.device)
    ipt.require(model.backbone or not require_backbone, no_backbone_message)
    return model


def open_or_create_model(args: Namespace) -> Model:
    """Create the model for `ipt learn`, or open the saved one and check it against `args`."""
    if not args.model.exists():
        name = args.backbone or DEFAULT_BACKBONE
        weights = args.weights or DEFAULT_WEIGHTS
        backbone = FastBackbone(name, weights, quick_gelu=args.quick_gelu, device=args.device)
        return ipt.IPT(backbone=backbone) if args.method == "ipt" else IPTPlus(backbone)

    model = open_model(args)
    assert model.backbone
    metadata = model.backbone.identity
    name = args.backbone
    if name not in (None, metadata["name"]):
        name = name.replace("/", "-")  # OpenAI writes ViT-B-32 as ViT-B/32.
    for flag, requested, saved in [
        ("--method", args.method, "ipt" if isinstance(model, ipt.IPT) else "plus"),
        ("--backbone", name, metadata["name"]),
        ("--quick-gelu", args.quick_gelu, metadata["quick_gelu"]),
    ]:
        if requested not in (None, saved):
            raise ValueError(f"{args.model} was created with {flag} {saved}, got {requested}")
    if isinstance(model, ipt.IPT) and model.bank and model.bank.from_names:
        raise ValueError(f"{args.model} was initialized with `text`: extend it from Python")
    if model.classes and not isinstance(model.classes[0], str):
        raise ValueError(f"{args.model} has integer labels: extend it from Python")
    return model


def find_image_errors(paths: Iterable[Path]) -> dict[Path, str]:
    """Map each of `paths` that cannot be loaded as an image to its error message."""
    errors = {}
    for path in paths:
        try:
            load_image(path)
        except ValueError as error:
            errors[path] = str(error)
    return errors
