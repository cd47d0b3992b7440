"""Writing a file completely or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a draft to write, which becomes `path` only if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"`path` must name a file. Received: the folder '{path}'.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Beside the target, since a rename is atomic only within one file system.
        drafts = tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent)
    except OSError as error:
        raise OSError(
            f"Cannot write '{path}': {error.strerror or error} ('{target.parent}'). "
            "Choose a path in a folder that you can write to."
        ) from error
    with drafts as folder:
        draft = Path(folder, target.name)
        yield draft
        draft.replace(target)
