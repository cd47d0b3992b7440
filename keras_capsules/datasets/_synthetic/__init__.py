"""Generators of training data."""
