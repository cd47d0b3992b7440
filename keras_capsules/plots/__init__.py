"""Pictures of what a capsule network has learned. Each function returns a Matplotlib `Figure`."""

from keras_capsules.plots._couplings import couplings
from keras_capsules.plots._decoded import perturbations, reconstructions, separated
from keras_capsules.plots._masks import overlays
from keras_capsules.plots._saliency import heat_maps, saliency
from keras_capsules.plots._scores import confusion_matrix, training_curves

__all__ = [
    "confusion_matrix",
    "couplings",
    "heat_maps",
    "overlays",
    "perturbations",
    "reconstructions",
    "saliency",
    "separated",
    "training_curves",
]
