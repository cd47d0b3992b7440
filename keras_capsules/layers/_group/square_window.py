"""A window whose placement a quarter turn of the image leaves as it is."""

from typing import Any, Self

from keras import ops

from keras_capsules._common.arguments import invalid
from keras_capsules._common.backend import fail_in_graph_unless
from keras_capsules._common.types import Shape, Tensor
from keras_capsules.layers._common.window import Window


class SquareWindow(Window):
    """Refuses an input that it would pad or crop more on one side than on the other."""

    @classmethod
    def checked(
        cls, rank: int, kernel_size: Any, strides: Any, padding: Any, dilation_rate: Any
    ) -> Self:
        window = super().checked(rank, kernel_size, strides, padding, dilation_rate)
        for name, given in {"kernel_size": kernel_size, "strides": strides}.items():
            if len(set(getattr(window, name))) > 1:
                fix = "Otherwise a quarter turn of the image would change the result."
                raise invalid(name, "the same along both axes", given, fix)
        if window.padding == "same" and window.strides[0] == 1 and window.kernel_size[0] % 2 == 0:
            fix = "An even window would be padded on one side, which breaks equivariance."
            raise invalid("kernel_size", 'odd with `padding="same"` at stride 1', kernel_size, fix)
        return window

    def check_fits(self, grid: Shape, layer_name: str) -> None:
        super().check_fits(grid, layer_name)
        for size in grid:
            if size is not None and not self._is_centred(size):
                larger = next(each for each in range(size, 3 * size + 99) if self._is_centred(each))
                fix = "Pad the image equally all round with `keras.layers.ZeroPadding2D`"
                if (larger - size) % 2:
                    fix = (
                        "Never pad one edge alone. Resize the image, or pad it equally ahead of "
                        "any pooling, as from 28x28 to 32x32"
                    )
                raise ValueError(
                    f"{layer_name} with kernel_size={self.kernel_size[0]}, strides="
                    f"{self.strides[0]} and padding={self.padding!r} would treat opposite edges "
                    "of the input differently, so that turning the image changes the result. "
                    f"Received: a grid of {'x'.join(map(str, grid))}; a side of {larger} would "
                    f"do. {fix}, or choose another window."
                )

    def output_grid_of(self, inputs: Tensor) -> list[Any]:
        grid = super().output_grid_of(inputs)
        for axis, size in enumerate(ops.shape(inputs)[1:3]):
            if not isinstance(size, int):
                rule = "windows_must_treat_opposite_edges_alike"
                grid[axis] *= ops.cast(fail_in_graph_unless(self._is_centred(size), rule), "int32")
        return grid

    def _is_centred(self, size: Any) -> Any:
        before, after = self._margins(0, size)
        left_out = (size + before + after - self.kernel_size[0]) % self.strides[0]
        equal = ops.equal if ops.is_tensor(size) else int.__eq__
        return equal(left_out + after - before, 0)
