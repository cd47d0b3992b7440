"""Losses on capsule activations."""

from keras_capsules.losses._margin import MarginLoss

__all__ = ["MarginLoss"]
