"""Ready models, and the class that pairs any capsule encoder with a decoder."""

from keras_capsules.models._classifiers.backbone import backbone_capsnet
from keras_capsules.models._classifiers.capsnet import capsnet
from keras_capsules.models._classifiers.classifier import CapsuleClassifier
from keras_capsules.models._classifiers.compact import compact_capsnet, compact_cnn
from keras_capsules.models._classifiers.deepcaps import deepcaps
from keras_capsules.models._classifiers.efficient import efficient_capsnet
from keras_capsules.models._classifiers.group import group_capsnet
from keras_capsules.models._classifiers.group_classifier import GroupCapsuleClassifier
from keras_capsules.models._classifiers.matrix import matrix_capsnet
from keras_capsules.models._classifiers.steerable import steerable_capsnet
from keras_capsules.models._segmenters.builder import capsule_segmenter
from keras_capsules.models._segmenters.segmenter import CapsuleSegmenter
from keras_capsules.models._segmenters.tiles import predict_mask
from keras_capsules.models._signals.builder import signal_capsnet
from keras_capsules.models._signals.classifier import SignalClassifier
from keras_capsules.models._stacked.clusterer import CapsuleClusterer
from keras_capsules.models._stacked.constellation import ConstellationAutoencoder
from keras_capsules.models._stacked.part_autoencoder import PartCapsuleAutoencoder
from keras_capsules.models._stacked.presets import StackedPreset, stacked_preset
from keras_capsules.models._stacked.stacked_autoencoder import StackedCapsuleAutoencoder
from keras_capsules.models._transforming import TransformingAutoencoder
from keras_capsules.models._video.segmenter import VisualTextualSegmenter

__all__ = [
    "CapsuleClassifier",
    "CapsuleClusterer",
    "CapsuleSegmenter",
    "ConstellationAutoencoder",
    "GroupCapsuleClassifier",
    "PartCapsuleAutoencoder",
    "SignalClassifier",
    "StackedCapsuleAutoencoder",
    "StackedPreset",
    "TransformingAutoencoder",
    "VisualTextualSegmenter",
    "backbone_capsnet",
    "capsnet",
    "capsule_segmenter",
    "compact_capsnet",
    "compact_cnn",
    "deepcaps",
    "efficient_capsnet",
    "group_capsnet",
    "matrix_capsnet",
    "predict_mask",
    "signal_capsnet",
    "stacked_preset",
    "steerable_capsnet",
]
