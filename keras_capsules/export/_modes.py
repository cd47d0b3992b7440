"""What each value of `quantization` means."""

from dataclasses import dataclass

from keras_capsules._forms import FLOAT_FILE, INT8_FILE, INT16_FILE, Form


@dataclass(frozen=True)
class Mode:
    """How to convert.

    Attributes:
        form: How capsule arithmetic is written.
        op_set: The name of the only `tf.lite.OpsSet` allowed.
        integer_dtype: The type of activations, inputs and outputs, if not float.
    """

    form: Form = FLOAT_FILE
    op_set: str = "TFLITE_BUILTINS"
    integer_dtype: str | None = None


MODES = {
    None: Mode(),
    "float16": Mode(),
    "dynamic_range": Mode(),
    "int8": Mode(INT8_FILE, "TFLITE_BUILTINS_INT8", "int8"),
    "int16x8": Mode(
        INT16_FILE, "EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8", "int16"
    ),
}
