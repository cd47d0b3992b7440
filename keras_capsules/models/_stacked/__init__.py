"""Stacked capsule autoencoders, which train without labels."""
