"""Stateless capsule arithmetic."""

from keras_capsules.ops._vectors import exponential_squash, length, squash

__all__ = ["exponential_squash", "length", "squash"]
