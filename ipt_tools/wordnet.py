"""Class names for WordNet ids such as n01440764, which name ImageNet's class directories.

The lists come from timm and open_clip, which are slow to import and so are imported lazily.
"""

from functools import cache

lazy from open_clip import IMAGENET_CLASSNAMES
lazy from timm.data.imagenet_info import ImageNetInfo

# open_clip's names for these ids, "missile" and "sunglasses", duplicate those of other classes.
NAME_OVERRIDES = {"n04008634": "projectile", "n04355933": "sunglass"}


@cache
def load_imagenet_names() -> dict[str, str]:
    """Map the sorted WordNet ids of the 1,000 ImageNet classes to open_clip's names for them."""
    names = dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))
    return names | NAME_OVERRIDES


@cache
def load_wordnet_names() -> dict[str, str]:
    """Map the WordNet id of each ImageNet-21k class to its name.

    It is the name from `load_imagenet_names` if there is one, or else the first WordNet synonym.
    """
    info = ImageNetInfo("imagenet-21k-goog")
    names = {}
    for wordnet_id in info.label_names():
        synonyms = info.label_name_to_description(wordnet_id)
        names[wordnet_id] = synonyms.split(",")[0]
    return names | load_imagenet_names()
