"""The model that segments the actor whom a sentence names in a video."""
