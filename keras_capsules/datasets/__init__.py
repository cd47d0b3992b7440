"""Labelled images, texts and volumes: by name, from a folder, or generated."""

from keras_capsules.datasets._dataset import Dataset
from keras_capsules.datasets._load import load
from keras_capsules.datasets._solids import solids
from keras_capsules.datasets._text import load_text

__all__ = ["Dataset", "load", "load_text", "solids"]
