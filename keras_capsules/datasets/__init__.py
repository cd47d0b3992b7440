"""Labelled images, by name or from a folder."""

from keras_capsules.datasets._dataset import Dataset
from keras_capsules.datasets._load import load

__all__ = ["Dataset", "load"]
