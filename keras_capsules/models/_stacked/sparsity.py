"""The loss terms that make object capsules specialise. All take `(batch, objects)`."""

from collections.abc import Mapping

from keras import ops

from keras_capsules._common.arguments import invalid, positive_number
from keras_capsules._common.types import Tensor
from keras_capsules.models._training.replicas import sum_over_replicas

_TINY = 1e-8


def checked_objects_per_example(given: float | None, num_objects: int, num_classes: int) -> float:
    """None selects one class's share of the objects."""
    count = positive_number(
        "objects_per_example", num_objects / num_classes if given is None else given
    )
    if count > num_objects:
        raise invalid("objects_per_example", f"at most `num_objects`, {num_objects}", given)
    return count


def check_batch_covers_classes(size: int, num_classes: int, weights: Mapping[str, float]) -> None:
    spans_batch = weights.get("between_prior") or weights.get("between_entropy")
    if spans_batch and size < num_classes:
        raise ValueError(
            f"The between-example sparsity asks for each object in 1/{num_classes} of a "
            f"batch, so batches must hold at least `num_classes`, {num_classes}, samples. "
            f"Received: batches of {size}. Use larger ones, lower `num_classes`, or set "
            "the `between_` entries of `term_weights` to 0. Only the last batch may be short."
        )


def prior_sparsity(presences: Tensor, per_example: float, num_classes: int) -> dict[str, Tensor]:
    """Asks for `per_example` objects in each example, and for each object in one class's share.

    The share is of the batch at hand, over all replicas and however short.
    """
    surplus = sum_over_replicas(ops.sum(presences - 1 / num_classes, 0))
    return {
        "within_prior": ops.square(ops.sum(presences, 1) - per_example),
        "between_prior": ops.mean(ops.square(surplus)),
    }


def posterior_entropies(masses: Tensor) -> dict[str, Tensor]:
    """Returns how evenly the objects share each example's parts, and the whole batch's."""
    in_batch = sum_over_replicas(ops.sum(masses, 0))
    return {"within_entropy": _entropy(masses), "between_entropy": _entropy(in_batch)}


def _entropy(masses: Tensor) -> Tensor:
    shares = masses / (ops.sum(masses, -1, keepdims=True) + _TINY)
    return -ops.sum(shares * ops.log(shares + _TINY), -1)
