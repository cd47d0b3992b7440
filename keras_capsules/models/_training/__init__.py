"""The base class of the ready models, and what it needs to train on each backend."""
