"""Has Google's own library read the metadata, and classify an image by it.

    python tests/export/read_metadata.py FOLDER

It takes the files of `tests.export.runtimes`, and needs tflite-support.
"""

import json
import sys
from pathlib import Path

import numpy as np
from tflite_support import metadata
from tflite_support.task import vision

NAMES = list("abcdefghié")

for name, std in {"labelled_float": 255.0, "labelled_pixels": 1.0}.items():
    path = Path(sys.argv[1], f"{name}.tflite")
    displayer = metadata.MetadataDisplayer.with_model_file(str(path))
    (graph,) = json.loads(displayer.get_metadata_json())["subgraph_metadata"]
    (image,) = graph["input_tensor_metadata"]
    assert image["content"]["content_properties"] == {"color_space": "RGB"}
    assert image["process_units"][0]["options"] == {"mean": [0.0], "std": [std]}
    assert displayer.get_associated_file_buffer("labels.txt").decode().split() == NAMES

    picture = vision.TensorImage.create_from_file(str(path.with_name("first.png")))
    result = vision.ImageClassifier.create_from_file(str(path)).classify(picture)
    found = {each.category_name: each.score for each in result.classifications[0].categories}
    expected = np.load(path.with_suffix(".npz"))["outputs"][0, 0]
    correlation = np.corrcoef([found[each] for each in NAMES], expected)[0, 1]
    print(f"{name}: the Task Library's labelled scores correlate with ours at {correlation:.4f}")
    assert correlation > 0.98
