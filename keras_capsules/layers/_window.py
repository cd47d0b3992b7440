"""The geometry of a sliding window over a grid of any rank."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from keras import ops

from keras_capsules._arguments import invalid, one_of, positive_ints
from keras_capsules._types import Config, Shape, Tensor


@dataclass(frozen=True)
class Window:
    """The arguments of a Keras convolution that decide where its kernel falls."""

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    dilation_rate: tuple[int, ...]

    @classmethod
    def checked(
        cls, rank: int, kernel_size: Any, strides: Any, padding: Any, dilation_rate: Any
    ) -> Self:
        """Builds a window from a user's arguments."""
        window = cls(
            positive_ints("kernel_size", kernel_size, rank),
            positive_ints("strides", strides, rank),
            one_of("padding", str(padding).lower(), ("valid", "same")),
            positive_ints("dilation_rate", dilation_rate, rank),
        )
        if max(window.strides) > 1 and max(window.dilation_rate) > 1:
            raise invalid("strides", "1 when `dilation_rate` is above 1", strides)
        return window

    @property
    def least_grid(self) -> tuple[int, ...]:
        """The smallest input that gives one output position."""
        if self.padding == "same":
            return (1,) * len(self.kernel_size)
        sizes = zip(self.kernel_size, self.dilation_rate, strict=True)
        return tuple((size - 1) * dilation + 1 for size, dilation in sizes)

    def output_grid(self, grid: Shape) -> tuple[int | None, ...]:
        axes = zip(grid, self.least_grid, self.strides, strict=True)
        return tuple(
            None if size is None else (size - least) // stride + 1 for size, least, stride in axes
        )

    def check_fits(self, grid: Shape, layer_name: str) -> None:
        if any(size is not None and size < 1 for size in self.output_grid(grid)):
            raise ValueError(
                f"{layer_name} with kernel_size={self.kernel_size} needs an input of at "
                f"least {'x'.join(map(str, self.least_grid))}. Received: "
                f"{'x'.join(map(str, grid))}. Use a larger input, a smaller "
                '`kernel_size` or `padding="same"`.'
            )

    def convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.conv(
            inputs,
            kernel,
            strides=self.strides,
            padding=self.padding,
            dilation_rate=self.dilation_rate,
            data_format="channels_last",
        )

    def get_config(self) -> Config:
        return asdict(self)
