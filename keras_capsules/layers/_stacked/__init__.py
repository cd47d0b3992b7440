"""The layers of stacked capsule autoencoders."""
