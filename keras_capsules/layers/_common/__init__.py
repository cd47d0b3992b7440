"""Layers that take any kind of capsules, and helpers that the families share."""
