"""A small segmenter, and small folders in the layouts of the public data sets."""

import av
import h5py
import numpy as np
from PIL import Image
from scipy.io import savemat

import keras_capsules as kc

WORDS = ["the", "red", "blue", "ball"]
HEIGHT, WIDTH, FRAMES = 32, 64, 8


def segmenter(input_shape=(3, 8, 12, 3), num_classes=2, **options):
    sizes = {
        "vocabulary": WORDS,
        "filters": (3, 4),
        "video_capsules": 2,
        "primary_kernel_size": 2,
        "max_words": 5,
        "word_dim": 4,
        "sentence_filters": 6,
        "sentence_capsules": 2,
        "decoder_filters": (8, 4),
        "skip_filters": 2,
    }
    return kc.models.VisualTextualSegmenter(input_shape, num_classes, **{**sizes, **options})


def numbered_frame(number):
    """The red of a frame tells its number, from 0."""
    return np.full((HEIGHT, WIDTH, 3), (30 * number, 128, 255), "uint8")


def box(left):
    mask = np.zeros((HEIGHT, WIDTH), "uint8")
    mask[4:12, left : left + 16] = 1
    return mask


def write_a2d(root, texts="."):
    clips, texts = root / "Release/clips320H", root / texts
    clips.mkdir(parents=True)
    videos = {"-0012": (17, 0), "007": (78, 1), "gone": (11, 0)}
    rows = [
        f"{name},{label},0:01,0:05,32,64,8,2,{split}\n" for name, (label, split) in videos.items()
    ]
    (root / "Release/videoset.csv").write_text("".join(rows))
    for name in ("-0012", "007"):
        with av.open(clips / f"{name}.mp4", "w") as video:
            stream = video.add_stream("mpeg4", 24, width=WIDTH, height=HEIGHT)
            for number in range(FRAMES):
                video.mux(
                    stream.encode(av.VideoFrame.from_ndarray(numbered_frame(number), "rgb24"))
                )
            video.mux(stream.encode())
    annotations = {
        "-0012/00001": {"instance": [2, 0], "id": [[35, 17]], "reMask": [box(40).T, box(0).T]},
        "-0012/00005": {"instance": [0], "id": [[17]], "reMask": box(8).T},
        "007/00008": {"instance": [1], "reMask": box(20).T},
    }
    for name, datasets in annotations.items():
        path = texts / f"a2d_annotation_with_instances/{name}.h5"
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.update({key: np.array(values, "float64") for key, values in datasets.items()})
    (texts / "a2d_missed_videos.txt").write_text("gone\n")
    (texts / "a2d_annotation.txt").write_text(
        'video_id,instance_id,query\n-0012,0,"A Man, running"\n-0012,2,the red ball\n'
        "-0012,1 (copy),a stray row\n007,1,a dog\ngone,0,no video\n"
    )
    return root


def write_jhmdb(root):
    images, masks = (root / each / "run/Run_[1]" for each in ("Rename_Images", "puppet_mask"))
    for folder in (images, masks):
        folder.mkdir(parents=True)
    for number in range(FRAMES):
        Image.fromarray(numbered_frame(number)).save(images / f"{number + 1:05}.png")
    savemat(masks / "puppet_mask.mat", {"part_mask": np.dstack([box(8 * at) for at in range(6)])})
    (root / "jhmdb_annotation.txt").write_text("video_id,query\nRun_[1],A man is RUNNING\n")
    return root
