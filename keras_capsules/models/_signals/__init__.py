"""Classifiers of sensor signals."""
