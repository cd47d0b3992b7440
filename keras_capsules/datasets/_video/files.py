"""Reading the files that video data sets are made of, with errors that name the file."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from keras_capsules._common.types import Array


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Names the file in any error from reading it, which most libraries' own errors do not."""
    try:
        yield
    except (FileNotFoundError, PermissionError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"'{path}' is not {kind} ({error}). Copy or download it again.") from error


def existing(folder: Path, *names: str) -> Path:
    """Returns the first of `names` that the folder has."""
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise FileNotFoundError(
        f"'{folder}' must hold {' or '.join(map(repr, names))}, and does not. Pass the data "
        "set's top folder, with all its archives unpacked."
    )


def read_table(path: Path, columns: int, header: Sequence[str] = ()) -> list[list[str]]:
    """Returns the rows below any header. Commas beyond `columns` belong to the last one."""
    with reading(path, "a CSV file in UTF-8, or in UTF-16 with a byte order mark"):
        content = path.read_bytes()
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
        lines = csv.reader(io.StringIO(text, newline=None), skipinitialspace=True)
        rows = []
        for number, row in enumerate(lines, 1):
            if any("\n" in each for each in row):
                raise ValueError(f"line {number} opens a quote and does not close it")
            if any(map(str.strip, row)):
                rows.append(row)
    if header and (found := [each.strip().lower() for row in rows[:1] for each in row]) != [
        *header
    ]:
        raise ValueError(f"'{path}' must start with '{','.join(header)}'. Received: {found}.")
    if short := [row for row in rows if len(row) < columns]:
        raise ValueError(f"Each row of '{path}' must have {columns} fields. Received: {short[0]}.")
    if blank := [row for row in rows if not "".join(row[columns - 1 :]).strip()]:
        raise ValueError(f"No row of '{path}' may end in a blank field. Received: {blank[0]}.")
    rows = [[*row[: columns - 1], ", ".join(row[columns - 1 :])] for row in rows]
    return [[each.strip() for each in row] for row in rows[bool(header) :]]


def numbered_files(folder: Path, suffix: str) -> list[Path]:
    files = [each for each in folder.glob(f"*{suffix}") if each.stem.isdecimal()]
    return sorted(files, key=lambda each: int(each.stem))


def video_decoder() -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise ImportError(
            'Reading video files needs PyAV. Install it with `pip install "keras-capsules[video]"`.'
        ) from error
    return av


def read_video_frames(path: Path, numbers: Sequence[int]) -> list[Array]:
    """Decodes from the start of the video, since seeking is reliable only for key frames."""
    found = {}
    with path.open("rb") as file, reading(path, "a video"), video_decoder().open(file) as video:
        number, frame = -1, None
        for number, frame in enumerate(video.decode(video=0)):
            if number in numbers:
                found[number] = frame.to_ndarray(format="rgb24")
            if number == numbers[-1]:
                break
        if frame is None or number < numbers[len(numbers) // 2]:
            raise ValueError(f"it ends after {number + 1} frames, before a labelled one")
        last = frame.to_ndarray(format="rgb24")
    return [found.get(each, last) for each in numbers]


def read_image_frames(paths: Sequence[Path], numbers: Sequence[int]) -> list[Array]:
    from PIL import Image

    images = []
    for path in (paths[min(each, len(paths) - 1)] for each in numbers):
        with reading(path, "an image"), Image.open(path) as image:
            images.append(np.asarray(image.convert("RGB")))
    return images
