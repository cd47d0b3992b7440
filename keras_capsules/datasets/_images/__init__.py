"""Readers for labelled images: folders, arrays and the published binary formats."""
