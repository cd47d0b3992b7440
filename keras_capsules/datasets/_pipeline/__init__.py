"""Batching, shuffling and augmentation, for every backend."""
