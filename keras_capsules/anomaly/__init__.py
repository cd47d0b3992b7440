"""Finding defects, and inputs that belong to none of the classes that a model has learned."""

from keras_capsules.anomaly._feature_autoencoder import feature_autoencoder
from keras_capsules.anomaly._protocol import HeldOut, auc, hold_out
from keras_capsules.anomaly._scorer import Scorer, score

__all__ = ["HeldOut", "Scorer", "auc", "feature_autoencoder", "hold_out", "score"]
