"""Comparing a file with its Keras model, and explaining where it falls short."""
