"""Stateless capsule arithmetic."""

from keras_capsules.ops._vectors import length, squash

__all__ = ["length", "squash"]
