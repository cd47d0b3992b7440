"""Capsule classifiers, and the builders of the published networks."""
