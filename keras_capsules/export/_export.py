"""The exporter: convert, inspect, run, compare, and only then write."""

import contextlib
import functools
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules._common.arguments import boolean, invalid, number, one_of, positive_int, spelled
from keras_capsules._common.backend import NO_TENSORFLOW, has_tensorflow
from keras_capsules._common.export_hooks import all_layers, needs_high_precision
from keras_capsules._common.files import local_path, replacing
from keras_capsules._common.forms import is_quantization_aware
from keras_capsules.export._conversion.assembly import assemble
from keras_capsules.export._conversion.convert import MODES, Conversion, forward
from keras_capsules.export._conversion.model_copy import float32_copy
from keras_capsules.export._conversion.scopes import routing_layers
from keras_capsules.export._description import Description
from keras_capsules.export._inputs import ModelInputs, Samples, count_samples, is_lazy_data
from keras_capsules.export._pixels import as_pixels, as_random_pixels
from keras_capsules.export._report import ExportError, ExportReport, ExportWarning
from keras_capsules.export._targets.ethos_u import compile_for_npu
from keras_capsules.export._targets.micro import check_in_micro
from keras_capsules.export._targets.target import (
    checked_target,
    compiled_path,
    warn_of_outdated_files,
)
from keras_capsules.export._tflite.flatbuffer import write
from keras_capsules.export._tflite.graph import highest_rank
from keras_capsules.export._tflite.versions import min_runtime_version
from keras_capsules.export._verification import verdict
from keras_capsules.export._verification.compare import (
    check_finite,
    compare,
    file_outputs,
    keras_outputs,
)
from keras_capsules.export._verification.decisions import output_kinds
from keras_capsules.export._verification.labels import Labels
from keras_capsules.export._verification.precision_loss import PrecisionLoss
from keras_capsules.export._verification.scale_check import warn_of_other_scale


def to_tflite(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    calibration_data: Any = None,
    batch_size: int | None = 1,
    verification_data: Any = None,
    verification_labels: Any = None,
    min_agreement: float = 0.99,
    float_routing: bool = False,
    class_names: Sequence[Any] | None = None,
    input_scale: float | None = None,
    input_offset: float = 0.0,
    pixel_input: bool = False,
    target: str | None = None,
    max_memory: int | None = None,
) -> ExportReport:
    """Writes a TFLite file of builtin ops, after running it in LiteRT beside Keras.

    If anything fails, an earlier file at `path` stays as it was. On JAX and torch, a child process
    runs TensorFlow's converter, and the file is compared with the model as it runs here. If
    TensorFlow is not installed, the model is saved as a `.keras` file beside `path`.

    Args:
        model: A built Keras model. Mixed precision is exported, and compared, in
            float32. A `CapsuleClassifier` leaves its decoder behind. An `anomaly.Scorer` stores
            its threshold in the file.
        path: Where to write. Missing folders are made.
        quantization: None or `"float32"`, `"float16"`, `"dynamic_range"`, `"int8"` or `"int16x8"`.
            The last two hold no float op, and take and give integers.
        calibration_data: About 200 typical inputs, which set the ranges of the
            integer modes. An array, a list or dict of them for several inputs, or a
            batched `tf.data.Dataset` or generator, of which 2,000 samples are read.
        batch_size: The file's fixed batch size, or None for any. Delegates want it fixed.
        verification_data: Inputs to compare on, in the same forms. Without them the
            calibration data serves, and without that, random numbers.
        verification_labels: The classes of those inputs, if they are arrays: numbers, names, or
            rows of zeros and ones. For one of several outputs, a dict with its name. They give
            the report both accuracies, and reveal data on
            another scale or classes in another order.
        min_agreement: Warn if a smaller share of answers stays the same. With EM, variational
            Bayes or self-routing, group or steerable capsules, or a stacked autoencoder, refuse
            such an integer-only file. At 0, no file is refused for its agreement or its accuracy.
        float_routing: In an integer mode, keep the layers that route in float.
        class_names: Stored in the file, in the order of the scores. None takes those of a
            `CapsuleClassifier`.
        input_scale: Stored in the file, which does not apply it. It tells a reader that the
            model takes `raw * input_scale + input_offset`, so 1 / 255 suits pixels in 0..1.
        pixel_input: Have the file take raw `uint8` pixels, and apply `input_scale` and
            `input_offset` itself. An int8 file then gives `uint8` too. The data that you pass here
            stays on the model's scale.
        target: `"ethos-u55"`, `"ethos-u65"` or `"ethos-u85"` also compiles the file with Arm's
            Vela, to `model.ethos-u55.tflite` or the like. Add your chip's number of multipliers,
            as in `"ethos-u55-256"`. `"micro"` runs the file in TFLite Micro, and writes
            `model.micro.h`. They need the extras `ethos-u` and `micro`.
        max_memory: The bytes of SRAM, or of arena, that the target may use.

    Returns:
        The file's size and ops, and its agreement with Keras.

    Raises:
        ExportError: An op has no builtin or integer form, the file does not run or is
            refused for its agreement, the model does not fit the labels or the target, or
            TensorFlow or the target's tool is not installed.

    Warns:
        ExportWarning: The file follows the model poorly, or the data seems on another scale.

    Example:
        >>> model = kc.models.compact_capsnet((8, 8, 1), 10)
        >>> kc.export.to_tflite(model, "model.tflite").agreement
        1.0
        >>> kc.export.TFLiteModel("model.tflite").predict(np.zeros((3, 8, 8, 1))).shape
        (3, 10)
    """
    _check_model(model)
    quantization = None if quantization == "float32" else quantization
    mode = MODES[one_of("quantization", quantization, MODES)]
    batch_size = None if batch_size is None else positive_int("batch_size", batch_size)
    min_agreement = number("min_agreement", min_agreement, 0, 1)
    if mode.integer_dtype and calibration_data is None:
        raise invalid(
            "calibration_data",
            f"given when {spelled('quantization', quantization)}",
            None,
            "Pass typical inputs, such as `calibration_data=x_train[:200]`.",
        )
    if boolean("float_routing", float_routing) and not mode.integer_dtype:
        raise ValueError(
            f"{spelled('float_routing')} must come with {spelled('quantization', 'int8')} or "
            f"'int16x8'. Received: {quantization or 'float32'}, which computes in float "
            "throughout. Leave it out."
        )
    float_layers = routing_layers(model) if float_routing else []
    description = Description.checked(model, class_names, input_scale, input_offset)
    if boolean("pixel_input", pixel_input):
        if description.input_scale is None:
            fix = (
                "Pass 0.00392157, which is 1 / 255, for a model of pixels in 0..1, or 1 if it "
                "scales them itself."
            )
            raise invalid("input_scale", f"given with {spelled('pixel_input', True)}", None, fix)
        description = replace(description, pixel_input=True)
    if target is None and max_memory is not None:
        raise invalid("max_memory", f"given with {spelled('target')} only", max_memory)
    hardware = (
        None if target is None else checked_target(target, max_memory, quantization, batch_size)
    )
    inputs = ModelInputs(model)
    labelled = calibration_data if verification_data is None else verification_data
    if verification_labels is not None and (labelled is None or is_lazy_data(labelled)):
        raise ValueError(
            f"{spelled('verification_labels')} must come with arrays as "
            f"{spelled('verification_data')}, since a stream may change its order. Received: "
            f"{type(labelled).__name__}."
        )
    calibration, verification = _read_data(inputs, calibration_data, verification_data)
    fed = verification
    if pixel_input:
        argument = "calibration_data" if verification_data is None else "verification_data"
        if labelled is None:
            calibration = verification = as_random_pixels(verification, description)
        fed = as_pixels(argument, verification, description)

    if not has_tensorflow():
        raise ExportError(f"{NO_TENSORFLOW} {_save_beside(model, path)}")

    with contextlib.ExitStack() as files:
        temporary = files.enter_context(replacing(path))
        run_keras = functools.partial(
            keras_outputs, functools.partial(forward, float32_copy(model), inputs.structure)
        )
        check_finite(expected := run_keras(verification))
        description.check_classes(each.shape for each in expected.values())
        names = description.class_names
        kinds = output_kinds(model, expected, len(names or ()))
        labels = None
        if verification_labels is not None:
            labels = Labels.checked(verification_labels, expected, names, description.threshold)
            kinds[labels.output] = replace(kinds[labels.output], decisions=(labels.decision,))
            _check_fit(labels, expected, verification, run_keras, may_refuse=min_agreement > 0)
        if mode.integer_dtype:
            warn_of_other_scale(model, calibration, verification)

        conversion = Conversion(inputs.structure, calibration, mode, batch_size, float_routing)
        file, find_loss = assemble(model, conversion, description)
        if float_layers and not any(op.touches_float for op in file.ops):
            raise ExportError(
                f"{spelled('float_routing')} found no op of the layer '{float_layers[0].name}'. "
                "Call it as an attribute of its model or layer, and not through another object."
            )
        temporary.write_bytes(content := write(file))
        found = file_outputs(temporary, fed, list(expected))
        comparisons = {name: compare(found[name], expected[name], kinds[name]) for name in expected}
        errors = np.concatenate([np.abs(found[x] - expected[x]).ravel() for x in expected])
        agreements = [x.agreement for x in comparisons.values() if x.agreement is not None]
        report = ExportReport(
            path=Path(path).expanduser(),
            quantization=quantization,
            size_bytes=len(content),
            ops=_counted(op.name for op in file.ops),
            float_ops=_counted(op.name for op in file.ops if op.touches_float),
            float_layers=tuple(each.name for each in float_layers),
            highest_rank=highest_rank(file.ops),
            num_samples=count_samples(verification),
            agreement=min(agreements, default=None),
            max_error=float(errors.max()),
            mean_error=float(errors.mean()),
            relative_error=max(each.relative_error for each in comparisons.values()),
            keras_accuracy=labels.accuracy(expected[labels.output]) if labels else None,
            file_accuracy=labels.accuracy(found[labels.output]) if labels else None,
            min_runtime_version=min_runtime_version(file.ops),
        )

        # The file is not yet in place, so that a refusal here writes nothing.
        findings = {
            name: verdict.findings(each, min_agreement, names if len(expected) == 1 else None)
            for name, each in comparisons.items()
        }
        if poor := [name for name in findings if findings[name]]:
            lines = [f"'{name}' {line}" for name in poor for line in findings[name]]
            loss = find_loss(verification, poor) or PrecisionLoss(None, "")
            report = replace(report, imprecise_layer=loss.layer)
            is_sensitive = any(map(needs_high_precision, all_layers(model)))
            is_strict = mode.integer_dtype and not float_routing and is_sensitive
            judges_agreement = bool(agreements) and len(expected) == 1
            is_unusable = verdict.is_unusable(
                report, min_agreement, judges_agreement=judges_agreement
            )
            guesses = labels is not None and labels.is_near_chance(found[labels.output])
            if min_agreement > 0 and (guesses or (is_strict and is_unusable)):
                raise verdict.refusal(report, lines, loss.explanation)
            verdict.warn(report, lines, loss.explanation)

        if hardware is not None:
            beside = compiled_path(report.path, hardware.name)
            if hardware.npu:
                outcome, compiled = compile_for_npu(hardware, file, beside)
            else:
                outcome, compiled = check_in_micro(hardware, file, content, beside, fed, found)
            files.enter_context(replacing(beside)).write_bytes(compiled)
            report = replace(report, target=outcome)
        warn_of_outdated_files(report, content)
    return report


def _check_fit(
    labels: Labels,
    expected: Samples,
    samples: Samples,
    run_keras: Callable[[Samples], Samples],
    *,
    may_refuse: bool,
) -> None:
    (name, x), *others = samples.items()
    can_rescale = not others and x.dtype.kind == "f"
    misfit = labels.misfit(
        expected[labels.output],
        x if can_rescale else None,
        lambda rescaled: run_keras({name: rescaled})[labels.output],
    )
    if misfit and may_refuse:
        raise ExportError(
            f"{misfit} To get a file all the same, pass {spelled('min_agreement', 0)}."
        )
    if misfit:
        warnings.warn(misfit, ExportWarning, stacklevel=3)


def _counted(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items()))


def _check_model(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        fix = "Load a file with `keras.saving.load_model`, or wrap a layer in a model."
        raise invalid("model", "a `keras.Model`", model, fix)
    if not model.built:
        raise invalid("model", "built", model, "Train it, or call it on a batch, first.")
    if any(map(is_quantization_aware, all_layers(model))):
        raise ExportError(
            "The model is inside `quantization_aware`, whose rounding would go into the file. "
            "Export it after the block."
        )


def _save_beside(model: keras.Model, path: str | os.PathLike[str]) -> str:
    """Saves the model under an unused name, so that the error does not lose the training."""
    stem = local_path("`path`", path).with_suffix("")
    names = (f"{stem}{f'-{number}' if number else ''}.keras" for number in itertools.count())
    saved = next(name for name in names if not Path(name).exists())
    with replacing(saved) as temporary:
        model.save(temporary)
    return f"The model is saved as '{saved}'."


def _read_data(
    inputs: ModelInputs, calibration_data: Any, verification_data: Any
) -> tuple[Samples, Samples]:
    """Returns calibration and verification samples, each standing in for the other."""
    if calibration_data is None and verification_data is None:
        return (samples := inputs.random_samples()), samples
    if verification_data is None:
        return (samples := inputs.samples("calibration_data", calibration_data)), samples
    verification = inputs.samples("verification_data", verification_data)
    if calibration_data is None:
        return verification, verification
    calibration = inputs.samples("calibration_data", calibration_data)
    for name in calibration:
        if calibration[name].shape[1:] != verification[name].shape[1:]:
            raise ValueError(
                f"{spelled('calibration_data')} and {spelled('verification_data')} must have "
                "samples of one shape, which the file then takes. Received: "
                f"{calibration[name].shape[1:]} and {verification[name].shape[1:]}."
            )
    return calibration, verification
