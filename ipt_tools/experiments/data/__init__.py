"""Datasets and their embeddings.

datasets, splits     what a dataset is; subsamples and hold-out splits
custom_datasets      a user's class directories or embeddings file
published_datasets   the benchmarks, with their `published_labels` and `class_lists`
backbones            the specification of a backbone
embeddings, cache    the embeddings of images and text, each computed once
"""
