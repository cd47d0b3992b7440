"""Training on several devices, several workers or a TPU, and resuming after a kill."""

from keras_capsules.distribute._backup import Backup
from keras_capsules.distribute._batches import batches
from keras_capsules.distribute._local_copy import local_copy
from keras_capsules.distribute._strategy import add_flags, get_strategy
from keras_capsules.distribute._workers import is_chief, output_folder

__all__ = [
    "Backup",
    "add_flags",
    "batches",
    "get_strategy",
    "is_chief",
    "local_copy",
    "output_folder",
]
