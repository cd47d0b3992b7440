"""What export raises."""


class ExportError(ValueError):
    """The model cannot become a sound file in the mode that was asked for."""


class ExportWarning(UserWarning):
    """The file was written, but it does not follow the Keras model closely."""
