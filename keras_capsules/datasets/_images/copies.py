"""Warns of samples that occur in two classes or in two splits, which falsifies an accuracy."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Sample(NamedTuple):
    """`name` is what a message calls it, and `content` its bytes or the file that holds them."""

    name: str
    content: bytes | Path
    split: str
    label: bytes


def warn_of_copies(samples: Iterable[Sample]) -> None:
    by_digest = defaultdict(list)
    for each in samples:
        content = each.content.read_bytes() if isinstance(each.content, Path) else each.content
        by_digest[hashlib.sha256(content).digest()].append(each._replace(content=b""))
    messages = {
        "label": "{count} sample(s) occur in more than one class, such as {pair}. Keep just one.",
        "split": "{count} sample(s) occur in more than one split, such as {pair}. The measured "
        "accuracy will be too high. Remove the copies.",
    }
    for field, message in messages.items():
        groups = ({getattr(each, field): each for each in same} for same in by_digest.values())
        if clashes := [list(each.values()) for each in groups if len(each) > 1]:
            pair = " and ".join(f"'{each.name}' ({each.split})" for each in sorted(clashes[0])[:2])
            warnings.warn(message.format(count=len(clashes), pair=pair), stacklevel=2)
