"""Showing users' text safely in a terminal or a page."""

import unicodedata

_UNPRINTABLE = {"Cc", "Cs", "Cn", "Zl", "Zp"}


def printable(text: object) -> str:
    """Spells out line breaks, terminal escapes and bytes that are not Unicode."""
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in _UNPRINTABLE else each
        for each in str(text)
    )
