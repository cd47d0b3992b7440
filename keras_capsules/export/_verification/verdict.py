"""Decides whether a file is poor, and words the warning or the refusal."""

import warnings
from collections.abc import Sequence

from keras_capsules._common.arguments import spelled
from keras_capsules.export._report import ExportError, ExportReport, ExportWarning
from keras_capsules.export._verification.compare import Comparison

# These errors are relative to an output's standard deviation.
_POOR_ERROR, _REFUSED_ERROR = 0.1, 0.25
# The share of one class's positives that may change. A lower `min_agreement` than the default
# allows more, in proportion.
_POOR_CHANGE = 0.1
_INTACT_ACCURACY_LOSS = 0.005


def findings(
    comparison: Comparison, min_agreement: float, class_names: Sequence[str] | None
) -> list[str]:
    """Says each way in which one output is poor."""
    lines = []
    if comparison.agreement is not None and comparison.agreement < min_agreement:
        lines.append(f"gives another answer in {1 - comparison.agreement:.2%} of cases")
    if comparison.relative_error > _POOR_ERROR:
        lines.append(f"is off by {comparison.relative_error:.0%} of its spread")
    worst = comparison.worst_class
    if worst is not None and worst.change > max(_POOR_CHANGE, 10 * (1 - min_agreement)):
        score = repr(class_names[worst.score]) if class_names else worst.score
        lines.append(
            f"finds {worst.kept} of Keras's {worst.in_keras} positives for score {score}, and "
            f"{worst.added} others"
        )
    return lines


def is_unusable(report: ExportReport, min_agreement: float, *, judges_agreement: bool) -> bool:
    disagrees = judges_agreement and (report.agreement or 0) < min_agreement
    return disagrees or (report.relative_error or 0) > _REFUSED_ERROR


def refusal(report: ExportReport, lines: Sequence[str], cause: str) -> ExportError:
    return ExportError(
        "Integers alone do not follow this model closely enough, so no file was "
        f"written.\n{_details(report, lines, cause)} To get this file all the same, pass "
        f"{spelled('min_agreement', 0)}."
    )


def warn(report: ExportReport, lines: Sequence[str], cause: str) -> None:
    warnings.warn(
        "The TFLite file has poor agreement with the Keras model.\n"
        f"{_details(report, lines, cause)}",
        ExportWarning,
        stacklevel=3,
    )


def _details(report: ExportReport, lines: Sequence[str], cause: str) -> str:
    sentences = [cause] if cause else []
    before, after = report.keras_accuracy, report.file_accuracy
    if before is not None and after is not None and before - after <= _INTACT_ACCURACY_LOSS:
        sentences.append("Its accuracy on these labels is intact all the same.")
    return "\n  ".join([str(report), *lines]) + "\n" + " ".join([*sentences, _remedy(report)])


def _remedy(report: ExportReport) -> str:
    if report.quantization is None:
        return "Check for a layer that is random at inference, or that the converter mistranslates."
    if report.quantization == "int8" and not report.float_layers:
        return (
            f"For a closer file, export with {spelled('quantization', 'int16x8')}, or with "
            f"{spelled('float_routing', True)}, which keeps just the routing in float."
        )
    if report.quantization == "int16x8" and not report.float_layers:
        return (
            f"For a closer file, pass {spelled('float_routing', True)}, or use "
            f"{spelled('quantization', 'float16')}."
        )
    closer = {"int8": "int16x8", "float16": "float32"}.get(report.quantization, "float16")
    return f"For a closer file, export with {spelled('quantization', closer)}."
