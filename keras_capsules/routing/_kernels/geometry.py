"""What a layer tells a kernel about its input."""

from collections.abc import Callable
from dataclasses import dataclass

from keras_capsules._common.types import Array


@dataclass(frozen=True)
class Geometry:
    """How the input becomes the children of each row.

    Attributes:
        sources: For a convolution, whose input is `(batch, *grid, types, dim)`, this takes the
            grid and gives `(output_positions, taps)` input positions, with -1 for padding.
            Without it, the input is `(rows, children, dim)`.
        softmax_scope: As in `Votes`.
        is_matrix: True if poses are 4x4 matrices. Each tap of a window is then a child.
    """

    sources: Callable[[tuple[int, ...]], Array] | None = None
    softmax_scope: str = "position"
    is_matrix: bool = False
