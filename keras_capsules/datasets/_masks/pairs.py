"""Finds the images in a folder, tells them from their masks, and pairs the two by name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from keras_capsules._common.arguments import invalid, spelled
from keras_capsules.datasets._images.decode import is_meant_as_image
from keras_capsules.datasets._images.splits import SPLIT_WORDS, split_in_name
from keras_capsules.datasets._walk import files, plain_name

_MASK_WORD = re.compile(
    "(mask|label|annot|annotation|ann|gt|gtfine|(ground)?truth|seg|segmentation|manual|target)s?"
)
_IMAGE_WORD = re.compile("(image|img|photo|picture|frame|raw|input|rgb|sat)s?")
_JOINED_TO_A_SPLIT = re.compile(f"({'|'.join(sorted(SPLIT_WORDS, key=len, reverse=True))})(.+)")
_NAMED = 5

Key = tuple[str, ...]


@dataclass(frozen=True)
class Pair:
    image: Path
    mask: Path
    split: str


def find_pairs(root: Path, patterns: Sequence[str]) -> list[Pair]:
    """`patterns` pick out the masks. Without any, words such as "mask" or "labels" do."""
    if not root.is_dir():
        raise invalid("folder", "a folder of images and masks", str(root), "It is no folder.")
    paths = list(filter(is_meant_as_image, files(root)))
    # Unpacking an archive often puts one more folder on top, whose name must not count.
    top = Path(os.path.commonpath([each.parent for each in paths] or [root]))
    images, masks = _images_and_masks(top, paths, patterns)

    by_key = defaultdict(list)
    for each in images:
        by_key[_split_of(top, each), next(_keys(each))].append(each)
    masks_of: dict[Path | None, list[Path]] = defaultdict(list)
    for mask in masks:
        keys = ((_split_of(top, mask), key) for key in _keys(mask))
        candidates = next((by_key[key] for key in keys if key in by_key), [])
        masks_of[_nearest(mask, candidates)].append(mask)

    if crowded := next((each for each in images if len(masks_of[each]) > 1), None):
        first = masks_of[crowded][0]
        example = first.parent.name if first.parent != masks_of[crowded][1].parent else "*_gt.png"
        raise ValueError(
            f"It is ambiguous which mask belongs to '{crowded}': {_listed(masks_of[crowded])}. "
            f"Choose by a folder's name or a pattern, as in {spelled('masks', example)}."
        )
    lone = {"image(s) without a mask": [each for each in images if not masks_of[each]]}
    lone["mask(s) without an image"] = masks_of[None]
    if problems := [f"{len(x)} {kind}: {_listed(x)}" for kind, x in lone.items() if x]:
        raise ValueError(
            f"'{root}' has {'; and '.join(problems)}. A mask must have its image's name, with or "
            "without a word such as _mask. Rename them, add their partners, or remove them."
        )
    return [Pair(each, masks_of[each][0], _split_of(top, each)) for each in images]


def _images_and_masks(
    top: Path, paths: list[Path], patterns: Sequence[str]
) -> tuple[list[Path], list[Path]]:
    def names(path: Path) -> Iterator[str]:
        return (plain_name(Path(each)) for each in path.relative_to(top).parts)

    def is_chosen(path: Path) -> bool:
        # A pattern may end at the file or at one of its folders, and have several parts.
        parts = [*top.absolute().parts, *names(path)]
        ends = range(len(top.absolute().parts) + 1, len(parts) + 1)
        places = (PurePath(*map(str.casefold, parts[:end])) for end in ends)
        return any(place.match(each.casefold()) for place in places for each in patterns)

    def with_a_mask_word(parts: slice) -> set[Path]:
        words = {each: _words(" ".join([*names(each)][parts])) for each in paths}
        found = {each for each in paths if any(map(_MASK_WORD.fullmatch, words[each]))}
        return found if len(found) < len(paths) else set()

    # Where the masks have folders of their own, an image may be called target_1.png.
    worded = with_a_mask_word(slice(-1)) or with_a_mask_word(slice(-1, None))
    masks = set(filter(is_chosen, paths)) if patterns else worded
    if not patterns and not masks:
        # Nobody keeps masks as JPEG and photos as PNG.
        is_photo = {each: each.suffix.lower() in (".jpg", ".jpeg") for each in paths}
        masks = {each for each in paths if not is_photo[each]} if any(is_photo.values()) else set()
    # Beside the masks that were chosen, others are no images either.
    images = [each for each in paths if each not in masks and each not in worded]
    if not images or not masks:
        that_match = f" that match {' or '.join(map(repr, patterns))}" * bool(patterns)
        raise ValueError(
            f"'{top}' must hold images and their masks, such as images/1.png and masks/1.png. "
            f"Received: {len(images)} images and {len(masks)} masks{that_match}. Name the masks' "
            f"folder, or give a pattern for their files, with {spelled('masks')}."
        )
    return images, [each for each in paths if each in masks]


def _words(name: str) -> list[str]:
    """Cuts up names such as trainannot, SegmentationClass and case_007."""
    # This is how Cityscapes marks its images.
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", name.replace("leftImg8bit", "image")).casefold()
    words: list[str] = []
    for word in re.findall(r"1st|2nd|\d+|[^\W\d_]+", name):
        joined = _JOINED_TO_A_SPLIT.fullmatch(word)
        words += joined.groups() if joined and _is_role(joined[2]) else [word]
    return words


def _is_role(word: str) -> bool:
    return bool(_MASK_WORD.fullmatch(word) or _IMAGE_WORD.fullmatch(word) or word in SPLIT_WORDS)


def _keys(path: Path) -> Iterator[Key]:
    """Gives what identifies a file, and then that without ever more of the words at its end."""
    words = _words(plain_name(path).rpartition(".")[0])
    for end in range(len(words), -1, -1):
        if end == len(words) or (end and not words[end].isdecimal()):
            kept = (each for each in words[:end] if not _is_role(each))
            yield tuple(str(int(each)) if each.isdecimal() else each for each in kept)


def _split_of(top: Path, path: Path) -> str:
    folders = (Path(" ".join(_words(each))) for each in path.relative_to(top).parts[:-1])
    return next(filter(None, map(split_in_name, folders)), "train")


def _nearest(mask: Path, images: list[Path]) -> Path | None:
    """Where several images have one name, it picks that in the most similar folder."""

    def likeness(image: Path) -> tuple[int, int]:
        shared_folders = len(set(image.parts[:-1]) & set(mask.parts[:-1]))
        return shared_folders, len(image.stem) * (image.stem in mask.stem)

    most = max(map(likeness, images), default=None)
    if len(best := [each for each in images if likeness(each) == most]) > 1:
        raise ValueError(
            f"It is ambiguous which image '{mask}' belongs to: {_listed(best)}. Rename them, or "
            "remove all but one."
        )
    return best[0] if best else None


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join([f"'{each}'" for each in paths[:_NAMED]] + ["..."] * (len(paths) > _NAMED))
