"""Readers and a generator of video clips with sentences."""
