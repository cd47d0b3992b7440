"""Multichannel series, such as sensor signals."""
