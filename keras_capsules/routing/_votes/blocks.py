"""Cutting a tensor's first axis into blocks whose temporaries fit in cache."""

import math
from dataclasses import dataclass
from typing import Self

from keras import ops

from keras_capsules._common.forms import current_form
from keras_capsules._common.types import Tensor

# A block's temporaries hold about this many values (2 MB).
_BLOCK_VALUES = 2**19


# Each block adds ops to the graph, which has to stay quick to trace.
_MAX_BLOCKS = 32


@dataclass(frozen=True)
class Blocks:
    """Splits `count` items into blocks of `size`.

    A block of one item drops its first axis, since a plain matmul is a third faster than a batch of
    one.
    """

    count: int
    size: int

    @classmethod
    def for_cache(cls, count: int, values_per_item: int) -> Self:
        if not current_form().uses_cache_blocks:
            return cls(count, count)
        return cls(count, max(_BLOCK_VALUES // values_per_item, math.ceil(count / _MAX_BLOCKS)))

    def split(self, x: Tensor) -> list[Tensor]:
        if self.size == 1:
            return list(ops.unstack(x, self.count))
        starts = list(range(self.size, self.count, self.size))
        return list(ops.split(x, starts)) if starts else [x]

    def join(self, blocks: list[Tensor]) -> Tensor:
        return ops.stack(blocks) if self.size == 1 else ops.concatenate(blocks)

    def sum(self, blocks: list[Tensor]) -> Tensor:
        """Adds up all items."""
        first, *others = blocks if self.size == 1 else [ops.sum(each, 0) for each in blocks]
        return sum(others, first)
