"""What export raises."""


class ExportError(ValueError):
    """The model cannot become a sound file in the mode that was asked for."""


class ExportWarning(UserWarning):
    """The file may not follow the Keras model closely."""
