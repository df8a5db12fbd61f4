"""Converts a class directory's name to the text prompt that CLIP encodes."""

import re

from ipt_tools.wordnet import load_wordnet_names

WORDNET_ID = re.compile(r"n\d{8}")
# This matches a class index, such as "001.", "01_" or "n02085620-", before a letter.
# The number in "10_euro" or "3.5 inch disk" is part of the name, and does not match.
INDEX_PREFIX = re.compile(r"^(\d+\.[ _]?|0\d+[-_]|n\d{8}[-_ ])(?=[^\W\d_])")
# A capital starts a new word only after three characters, so "iPod" and "McLaren" are not split.
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=\w\w[a-z])(?=[A-Z][a-z])")


def build_text_prompt(name: str) -> str:
    return f"a photo of a {normalize_class_name(name)}."


def normalize_class_name(name: str) -> str:
    """Convert `name` to words: `001.Pink_Primrose` and `PinkPrimrose` give "Pink Primrose".

    A WordNet id gives its class name. The case is kept, since CLIP's tokenizer lowercases it.
    """
    if WORDNET_ID.fullmatch(name):
        return load_wordnet_names().get(name, name)
    words = INDEX_PREFIX.sub("", name).replace("_", " ")
    if " " in words:
        return words
    return CAMEL_CASE_BOUNDARY.sub(" ", words)
