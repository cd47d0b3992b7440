"""Images, masks, signals, texts, volumes, point sets and clips: by name, from files, or made."""

from keras_capsules.datasets._dataset import Dataset
from keras_capsules.datasets._images.canvas import on_canvas
from keras_capsules.datasets._images.folders import load_images
from keras_capsules.datasets._images.image_files import ImageFiles
from keras_capsules.datasets._images.load import load
from keras_capsules.datasets._masks.load import MaskedImages, load_masks
from keras_capsules.datasets._signals.load import Signals, load_signals
from keras_capsules.datasets._synthetic.constellations import Constellations, constellations
from keras_capsules.datasets._synthetic.multi_mnist import Overlaps, multi_mnist
from keras_capsules.datasets._synthetic.pairs import Pairs, shifted_pairs, warped_pairs
from keras_capsules.datasets._synthetic.solids import solids
from keras_capsules.datasets._synthetic.stereo import stereo_pairs
from keras_capsules.datasets._text import load_text
from keras_capsules.datasets._video.a2d import a2d_sentences
from keras_capsules.datasets._video.jhmdb import jhmdb_sentences
from keras_capsules.datasets._video.moving_shapes import MovingShapes, moving_shapes
from keras_capsules.datasets._video.sentence_clips import SentenceClips

__all__ = [
    "Constellations",
    "Dataset",
    "ImageFiles",
    "MaskedImages",
    "MovingShapes",
    "Overlaps",
    "Pairs",
    "SentenceClips",
    "Signals",
    "a2d_sentences",
    "constellations",
    "jhmdb_sentences",
    "load",
    "load_images",
    "load_masks",
    "load_signals",
    "load_text",
    "moving_shapes",
    "multi_mnist",
    "on_canvas",
    "shifted_pairs",
    "solids",
    "stereo_pairs",
    "warped_pairs",
]
