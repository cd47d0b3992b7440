"""One `Task` for each kind of job."""

from keras_capsules.cli._tasks.anomaly import ANOMALY
from keras_capsules.cli._tasks.classification import CLASSIFICATION
from keras_capsules.cli._tasks.cluster import CLUSTERING
from keras_capsules.cli._tasks.multi_label import MULTI_LABEL
from keras_capsules.cli._tasks.segmentation import SEGMENTATION
from keras_capsules.cli._tasks.signal import SIGNAL

TASKS = {
    each.name: each
    for each in (CLASSIFICATION, MULTI_LABEL, ANOMALY, SEGMENTATION, SIGNAL, CLUSTERING)
}
