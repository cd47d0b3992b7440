"""Every public layer, routing and model, with arguments that are not the defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np

import keras_capsules as kc
from keras_capsules import groups, layers, models
from keras_capsules.routing import (
    AttentionRouting,
    DynamicRouting,
    EMRouting,
    InvertedAttentionRouting,
    SelfAttentionRouting,
    SelfRouting,
    VariationalBayesRouting,
)


@dataclass(frozen=True)
class Values:
    """One input: floats of a shape, activations from 0 to 1, or labels if `classes` is given."""

    shape: tuple
    classes: int | None = None
    is_activation: bool = False

    def symbolic(self, name=None):
        return keras.Input(self.shape, dtype="int32" if self.classes else "float32", name=name)

    def sample(self, rng, count, scale):
        if self.classes:
            return rng.integers(self.classes, size=(count, *self.shape), dtype="int32")
        if self.is_activation:
            return (min(scale, 1) * rng.uniform(size=(count, *self.shape))).astype("float32")
        return (scale * rng.uniform(-0.5, 1, (count, *self.shape))).astype("float32")


@dataclass(frozen=True)
class Case:
    """`make(**arguments)` must pass every check that `exempt` gives no reason against."""

    make: Callable
    inputs: object
    arguments: dict = field(default_factory=dict)
    variant: str = ""
    exempt: dict = field(default_factory=dict)

    @property
    def id(self):
        return "-".join(filter(None, [self.make.__name__, self.variant]))

    @property
    def is_slow(self):
        """Whether it is left to `pytest -m release`, as most whole models are."""
        return self.make.__name__ in models.__all__ and self.make is not models.CapsuleClassifier

    @property
    def repeats_an_implementation(self):
        """True for other ranks and options. `CapsuleLayer`'s variants route in different ways."""
        is_new = self.make is kc.CapsuleLayer and self.variant not in ("leaky", "one_parent")
        return self.make.__name__.endswith(("1D", "3D")) or (bool(self.variant) and not is_new)

    def new(self):
        return self.make(
            **{
                name: value() if isinstance(value, Fresh) else value
                for name, value in self.arguments.items()
            }
        )

    def model(self):
        """Returns the case as a built model."""
        made = self.new()
        if isinstance(made, keras.Model):
            return made
        inputs = self.symbolic()
        return keras.Model(inputs, made(inputs))

    def symbolic(self):
        if isinstance(self.inputs, dict):
            return {name: each.symbolic(name) for name, each in self.inputs.items()}
        return keras.tree.map_structure(Values.symbolic, self.inputs)

    def sample(self, count, scale=1.0):
        rng = np.random.default_rng(count)
        # On torch, `map_structure` would draw a dict's entries in another order.
        drawn = [each.sample(rng, count, scale) for each in keras.tree.flatten(self.inputs)]
        return keras.tree.pack_sequence_as(self.inputs, drawn)


@dataclass(frozen=True)
class Fresh:
    """An argument that has weights, and so is made anew for each check."""

    make: Callable

    def __call__(self):
        return self.make()


def matrices(*shape):
    return posed(*shape, dim=16)


def posed(*shape, dim=2):
    return {"pose": Values((*shape, dim)), "activation": Values(shape, is_activation=True)}


def _group_encoder():
    return models.group_capsnet((4, 4, 1), 3, filters=2, conv_capsules=(2,), decoder=False).encoder


def _encoder():
    return keras.Sequential(
        [keras.Input((6, 5, 2)), layers.PrimaryCapsule2D(2, 4, 3), kc.CapsuleLayer(3, 5)]
    )


def small_backbone():
    """Three stages, for images of any size."""
    stages = [keras.layers.Conv2D(x, 3, 2, "same", activation="relu") for x in (6, 8, 12)]
    return keras.Sequential([keras.Input((None, None, 3)), *stages])


def _pixel_capsules():
    image = keras.Input((None, None, 2))
    scores = layers.CapsuleActivation()(layers.PrimaryCapsule2D(3, 4, 3, padding="same")(image))
    return keras.Model(image, {"scores": scores})


def _segmenter(input_shape):
    return {"input_shape": input_shape, "num_classes": 3, "filters": 2}


def _decoder():
    return keras.Sequential([keras.layers.Dense(60, activation="sigmoid")])


VECTORS = Values((6, 4))
GRID = Values((3, 2, 2, 4))
SEQUENCE = Values((7, 2, 4))
IMAGE = Values((5, 4, 2, 3))
VOLUME = Values((4, 3, 4, 2, 3))
POSED = {"pose": Values((3, 2, 4)), "activation": Values((3, 2))}
POSED_CLASSES = {"pose": Values((6, 4)), "activation": Values((6,))}

TYPES = {"num_capsules": 3}
SIZES = {**TYPES, "capsule_dim": 5}
WEIGHT_OPTIONS = {
    "use_bias": True,
    "kernel_initializer": keras.initializers.RandomNormal(stddev=0.3),
    "bias_initializer": keras.initializers.Constant(0.1),
    "kernel_regularizer": keras.regularizers.L2(0.02),
    "bias_regularizer": keras.regularizers.L1(0.03),
    "kernel_constraint": keras.constraints.MaxNorm(4),
    "bias_constraint": keras.constraints.NonNeg(),
}
KERNEL_OPTIONS = {name: value for name, value in WEIGHT_OPTIONS.items() if "kernel" in name}
MODEL_SIZES = {"num_classes": 3, "filters": 4, "primary_capsules": 2, "primary_dim": 4}

AUTOENCODER_SIZES = {
    **TYPES,
    "input_shape": (5, 4, 2),
    "recognition_units": 4,
    "generation_units": 6,
}

DRAWS_TEMPLATES = {"test_integer_tflite": "the warp, which no encoder needs, has no integer form"}

PARTS = {**posed(3, dim=6), "features": Values((3, 2))}
TEMPLATES = {"template_size": (3, 4), "pixel_std": 0.5}
PART_SIZES = {
    **TEMPLATES,
    "input_shape": (7, 6, 3),
    "num_parts": 3,
    "filters": (4, 5),
    "strides": (1, 2),
    "feature_dim": 2,
    "noise": 1.0,
    "sampled_pixels": 9,
    "scatter": True,
}
OBJECT_SIZES = {
    "num_objects": 2,
    "num_classes": 3,
    "objects_per_example": 1.25,
    "num_layers": 1,
    "num_heads": 2,
    "hidden_dim": 5,
    "object_dim": 3,
    "object_units": 4,
}

STACKED_TERMS = ("image_nll", "part_nll", "deformation", "within_prior", "between_prior")
STACKED_TERMS += ("within_entropy", "between_entropy", "contrastive")
CLIPS = {"sentence": Values((5,), classes=7), "video": Values((3, 6, 8, 2))}
SEGMENTER_SIZES = {
    "input_shape": (3, 6, 8, 2),
    "num_classes": 3,
    "vocabulary": 7,
    "filters": (3, 4),
    "video_capsules": 2,
    "primary_kernel_size": 2,
    "max_words": 5,
    "word_dim": 4,
    "sentence_filters": 6,
    "sentence_widths": (1, 2),
    "sentence_capsules": 3,
    "decoder_filters": (5, 4),
    "skip_filters": 2,
}

TUNED_EM = EMRouting(
    2,
    inverse_temperature=0.5,
    variance_floor=0.01,
    reference_mass=None,
    beta_a_initializer="ones",
    beta_u_initializer="random_normal",
    fast_gradient=False,
)

LATER_ROUTINGS = {
    "variational_bayes": VariationalBayesRouting(2),
    "affine_bayes": VariationalBayesRouting(2, affine_logits=True),
    "inverted_attention": InvertedAttentionRouting(3),
    "self_routing": SelfRouting(),
    "damped_em": EMRouting(damping=0.3, prior_mass=0.5, prior_variance=0.2),
}
INTERESTS = {"num_interests": 3, "capsule_dim": 5}

CASES = [
    Case(kc.CapsuleLayer, VECTORS, {**SIZES, "num_capsules": 1}, "one_parent"),
    Case(kc.CapsuleLayer, GRID, {**SIZES, **WEIGHT_OPTIONS}),
    Case(kc.CapsuleLayer, GRID, {**SIZES, "share_weights": True, "initial_gain": 1.5}, "shared"),
    Case(kc.CapsuleLayer, Values((6, 12)), {**SIZES, "initial_gain": 0.5}, "wide_input"),
    Case(
        kc.CapsuleLayer,
        VECTORS,
        {**SIZES, "routing": DynamicRouting(2, leaky=True, stop_gradient=True)},
        "leaky",
    ),
    Case(
        layers.PrimaryCapsule2D,
        Values((7, 6, 3)),
        {**SIZES, **WEIGHT_OPTIONS, "kernel_size": (3, 2), "strides": (2, 2), "padding": "same"},
    ),
    Case(
        layers.PrimaryCapsule2D,
        Values((7, 6, 3)),
        {**SIZES, "kernel_size": (2, 2), "dilation_rate": (3, 2), "use_bias": False},
        "dilated",
    ),
    Case(kc.CapsuleLayer, GRID, {**SIZES, "routing": SelfAttentionRouting()}, "attention"),
    Case(
        layers.PrimaryCapsule1D,
        Values((8, 3)),
        {**SIZES, **WEIGHT_OPTIONS, "kernel_size": (3,), "strides": (2,), "padding": "same"},
    ),
    Case(
        layers.PrimaryCapsule3D,
        Values((5, 4, 6, 2)),
        {
            **SIZES,
            **WEIGHT_OPTIONS,
            "kernel_size": (3, 2, 2),
            "strides": (2, 1, 2),
            "padding": "same",
        },
    ),
    Case(
        layers.PrimaryCapsule3D,
        Values((5, 4, 6, 2)),
        {**SIZES, "kernel_size": (2, 2, 2), "dilation_rate": (2, 1, 3)},
        "dilated",
    ),
    Case(
        layers.ConvCapsule1D,
        SEQUENCE,
        {
            **SIZES,
            "kernel_size": (3,),
            "dilation_rate": (2,),
            "padding": "causal",
            "share_weights": True,
        },
    ),
    Case(
        layers.ConvCapsule2D,
        IMAGE,
        {**SIZES, **WEIGHT_OPTIONS, "kernel_size": (3, 2), "strides": (2, 1), "padding": "same"},
    ),
    Case(
        layers.ConvCapsule2D,
        IMAGE,
        {**SIZES, "kernel_size": (2, 2), "routing": SelfAttentionRouting(), "initial_gain": 1.1},
        "attention",
    ),
    Case(
        layers.ConvCapsule3D,
        VOLUME,
        {
            **SIZES,
            "kernel_size": (2, 2, 3),
            "strides": (1, 1, 2),
            "padding": "same",
            "initial_gain": 1.0,
        },
    ),
    Case(
        layers.DeepCapsConv,
        IMAGE,
        {
            **SIZES,
            **WEIGHT_OPTIONS,
            "kernel_size": (2, 3),
            "strides": (2, 1),
            "padding": "valid",
            "routing": DynamicRouting(2, leaky=True),
        },
    ),
    Case(
        layers.DeepCapsCell,
        IMAGE,
        {**SIZES, **KERNEL_OPTIONS, "kernel_size": (2, 3), "strides": (1, 1)},
    ),
    Case(
        layers.DeepCapsCell,
        Values((5, 4, 3)),
        {**SIZES, "skip_routing": DynamicRouting(2)},
        "routed",
    ),
    Case(
        kc.CapsuleLayer,
        GRID,
        {**SIZES, **WEIGHT_OPTIONS, "routing": EMRouting(2)},
        "em",
    ),
    Case(
        layers.PrimaryMatrixCapsule2D,
        Values((7, 6, 3)),
        {**TYPES, **WEIGHT_OPTIONS, "kernel_size": (3, 2), "strides": (2, 2), "padding": "same"},
    ),
    Case(
        layers.PrimaryMatrixCapsule3D,
        Values((5, 4, 6, 2)),
        {**TYPES, "kernel_size": (2, 2, 2), "dilation_rate": (2, 1, 3), "use_bias": False},
    ),
    Case(
        layers.MatrixConvCapsule2D,
        matrices(5, 4, 2),
        {**TYPES, **KERNEL_OPTIONS, "kernel_size": (3, 2), "strides": (2, 1), "padding": "same"},
    ),
    Case(
        layers.MatrixConvCapsule3D,
        matrices(4, 3, 4, 2),
        {**TYPES, "kernel_size": (2, 2, 2), "dilation_rate": (2, 1, 1), "routing": TUNED_EM},
    ),
    Case(
        layers.MatrixConvCapsule3D,
        matrices(4, 3, 4, 2),
        {
            **TYPES,
            "kernel_size": (2, 3, 3),
            "strides": (1, 2, 2),
            "padding": "same",
            "capsule_pooling": True,
            "routing": EMRouting(1),
        },
        "pooled",
    ),
    Case(
        layers.MatrixCapsuleLayer,
        matrices(3, 2, 2),
        {**TYPES, **KERNEL_OPTIONS},
    ),
    Case(
        layers.MatrixCapsuleLayer,
        matrices(3, 2, 2),
        {**TYPES, **KERNEL_OPTIONS, "coordinate_addition": False, "routing": DynamicRouting(2)},
        "dynamic",
    ),
    Case(
        layers.GroupCapsuleLayer,
        posed(3, 2, 2),
        {**TYPES, **KERNEL_OPTIONS, "iterations": 2},
    ),
    Case(
        layers.GroupCapsuleLayer,
        posed(5, dim=8),
        {**TYPES, "group": groups.Product(groups.SO3(), groups.Translation(2), groups.SO2())},
        "product",
    ),
    Case(
        layers.GroupCapsuleLayer,
        posed(5, dim=4),
        {
            **TYPES,
            "group": groups.GeneralLinear(2),
            "kernel_initializer": keras.initializers.RandomNormal(stddev=0.3),
        },
        "general_linear",
        {"test_integer_tflite": "Random poses have singular means. See test_general_linear.py."},
    ),
    Case(
        layers.PrimaryGroupCapsule2D,
        Values((5, 4, 3)),
        {"per_channel": True, "threshold": 0.001},
    ),
    Case(
        layers.GroupConvCapsule2D,
        posed(5, 3, 2),
        {
            **TYPES,
            **WEIGHT_OPTIONS,
            "kernel_size": 3,
            "strides": 2,
            "padding": "same",
            "iterations": 2,
            "hidden_units": 4,
            "hidden_activation": keras.activations.relu,
        },
    ),
    Case(
        layers.PoseAlignedConv2D,
        [Values((5, 4, 3)), posed(5, 4, 2)],
        {**WEIGHT_OPTIONS, "filters": 4, "control_points": 3, "activation": keras.activations.tanh},
    ),
    Case(
        models.group_capsnet,
        Values((6, 4, 2)),
        {
            "input_shape": (6, 4, 2),
            "num_classes": 3,
            "filters": 6,
            "conv_capsules": (2,),
            "hidden_units": 4,
            "normalize_features": True,
            "decoder_units": (8,),
        },
    ),
    Case(
        layers.SteerableCapsule2D,
        posed(6, 5, 2),
        {**TYPES, **KERNEL_OPTIONS, "kernel_size": 3, "strides": 2, "iterations": 1},
    ),
    Case(
        layers.SteerableCapsule2D,
        Values((5, 4, 2)),
        {**TYPES, "kernel_size": 4, "padding": "valid", "activation": "sigmoid"},
        "images",
    ),
    Case(
        models.steerable_capsnet,
        Values((7, 4, 2)),
        {
            "input_shape": (7, 4, 2),
            "num_classes": 3,
            "conv_capsules": (2, 3),
            "kernel_size": 3,
            "decoder": True,
            "decoder_units": (8,),
        },
    ),
    Case(
        models.GroupCapsuleClassifier,
        Values((4, 4, 1)),
        {"encoder": Fresh(_group_encoder), "capsule_loss": kc.losses.SpreadLoss(0.8)},
    ),
    Case(
        models.TransformingAutoencoder,
        [Values((5, 4, 2)), Values((2,))],
        {**AUTOENCODER_SIZES, "output_activation": keras.activations.tanh},
    ),
    Case(
        models.TransformingAutoencoder,
        [Values((5, 4, 2)), Values((3, 3))],
        {
            **AUTOENCODER_SIZES,
            "transformation": "matrix",
            "hidden_activation": keras.activations.tanh,
        },
        "matrix",
    ),
    Case(
        layers.SetTransformer,
        [VECTORS, Values((6,), is_activation=True)],
        {"num_outputs": 3, "output_dim": 5, "num_layers": 1, "num_heads": 2, "hidden_dim": 7},
    ),
    Case(
        layers.ObjectCapsuleDecoder,
        VECTORS,
        {"num_votes": 3, "transformation": "similarity", "hidden_units": 5, "code_dim": 2},
    ),
    Case(
        layers.PrimaryPartCapsule2D,
        Values((3, 2, 4)),
        {**TYPES, "feature_dim": 2, "scatter": True, "noise": 1.0, "seed": 3},
    ),
    Case(
        layers.TemplateDecoder,
        PARTS,
        {**TEMPLATES, "image_shape": (5, 6, 2), "use_alpha": False, "template_activation": "clip"},
        exempt=DRAWS_TEMPLATES,
    ),
    Case(
        models.ConstellationAutoencoder,
        [Values((5, 2)), Values((5,), is_activation=True)],
        {
            **OBJECT_SIZES,
            "num_points": 5,
            "num_votes": 3,
            "min_vote_scale": 0.05,
            "object_noise": 1.0,
        },
    ),
    Case(
        models.PartCapsuleAutoencoder,
        Values((7, 6, 3)),
        {**PART_SIZES, "target": "pixels", "term_weights": {"image_nll": 2.0}},
        exempt=DRAWS_TEMPLATES,
    ),
    Case(
        models.StackedCapsuleAutoencoder,
        Values((7, 6, 3)),
        {**PART_SIZES, **OBJECT_SIZES, "object_noise": 0.5, "use_alpha": False},
    ),
    Case(
        models.StackedCapsuleAutoencoder,
        Values((7, 6, 3)),
        {
            **PART_SIZES,
            **OBJECT_SIZES,
            "object_noise": 0.5,
            "presence_bias": 1.0,
            "normalize_parts": True,
            "distortion": 0.5,
            "term_weights": dict.fromkeys(STACKED_TERMS, 0.5),
        },
        "contrastive",
    ),
    Case(
        layers.VisualTextualRouting,
        [matrices(3, 2, 2), matrices(4)],
        {**TYPES, **KERNEL_OPTIONS},
    ),
    Case(
        models.VisualTextualSegmenter,
        CLIPS,
        {
            **SEGMENTER_SIZES,
            "routing": EMRouting(2, inverse_temperature=(0.3, 0.4), standardize_cost=True),
        },
    ),
    Case(
        models.VisualTextualSegmenter,
        CLIPS,
        {**SEGMENTER_SIZES, "fusion": "concatenation", "primary_padding": "same"},
        "concatenation",
    ),
    Case(
        layers.VisualTextualRouting,
        [matrices(3, 2, 2), matrices(4)],
        {**TYPES, "routing": AttentionRouting(4)},
        "attention",
    ),
    Case(
        models.VisualTextualSegmenter,
        CLIPS,
        {
            **SEGMENTER_SIZES,
            "fusion": "attention",
            "normalize_features": True,
            "decode_activations": True,
        },
        "attention",
    ),
    Case(
        models.VisualTextualSegmenter,
        CLIPS,
        {**SEGMENTER_SIZES, "fusion": "attention", "contrastive_weight": 0.5},
        "contrastive",
    ),
    Case(
        models.TransformingAutoencoder,
        [Values((5, 4, 2)), Values((3, 3))],
        {**AUTOENCODER_SIZES, "transformation": "matrix", "consistency_weight": 0.5},
        "consistency",
    ),
    Case(layers.Squash, VECTORS, {"axis": 1}),
    Case(layers.Squash, VECTORS, {"axis": 1, "kind": "exponential"}, "exponential"),
    Case(layers.CapsuleActivation, GRID),
    Case(layers.CapsuleActivation, POSED, variant="dict"),
    Case(layers.CapsulePose, GRID),
    Case(layers.CapsulePose, POSED, variant="dict"),
    Case(layers.FlattenCapsules, GRID),
    Case(layers.FlattenCapsules, POSED, variant="dict"),
    Case(layers.CapsuleDropout, GRID, {"rate": 0.25, "seed": 3}),
    Case(layers.CapsuleDropout, POSED, {"rate": 0.25}, "dict"),
    Case(layers.CapsuleMask, VECTORS),
    Case(layers.CapsuleMask, VECTORS, {"class_independent": True}, "independent"),
    Case(layers.CapsuleMask, POSED_CLASSES, variant="dict"),
    Case(
        layers.CapsuleMask,
        [VECTORS, Values((), classes=6)],
        variant="labelled",
    ),
    Case(
        models.CapsuleClassifier,
        Values((6, 5, 2)),
        {
            "encoder": Fresh(_encoder),
            "decoder": Fresh(_decoder),
            "reconstruction_weight": 0.01,
            "pixel_range": (-1, 1),
            "class_independent": True,
            "default_loss": "spread",
            "class_names": ("cat", "猫", "3"),
        },
    ),
    Case(
        models.deepcaps,
        Values((9, 12, 3)),
        {
            "input_shape": (9, 12, 3),
            "num_classes": 3,
            "filters": 4,
            "cell_capsules": (2, 3),
            "cell_dims": (4, 4),
            "reconstruction_loss": "binary_crossentropy",
        },
    ),
    Case(
        models.efficient_capsnet,
        Values((13, 12, 1)),
        {
            "num_classes": 3,
            "primary_dim": 4,
            "input_shape": (13, 12, 1),
            "filters": (4, 4, 4, 8),
            "decoder_units": (8,),
        },
    ),
    Case(
        models.matrix_capsnet,
        Values((9, 11, 2)),
        {
            "input_shape": (9, 11, 2),
            "num_classes": 3,
            "routing": EMRouting(2),
            "filters": 4,
            "primary_capsules": 2,
            "conv_capsules": (3,),
            "stem_padding": "same",
            "normalize_input": True,
            "decoder": True,
            "decoder_units": (8,),
        },
    ),
    Case(
        models.capsnet,
        Values((19, 17, 1)),
        {**MODEL_SIZES, "input_shape": (19, 17, 1), "decoder_units": (8,), "class_bias": True},
    ),
    Case(
        models.compact_capsnet,
        Values((9, 20, 3)),
        {**MODEL_SIZES, "input_shape": (9, 20, 3), "decoder": True, "dropout": 0.5},
    ),
    Case(
        models.backbone_capsnet,
        Values((12, 16, 3)),
        {
            "backbone": Fresh(small_backbone),
            "num_classes": 3,
            "input_shape": (12, 16, 3),
            "input_scale": 2 / 255,
            "input_offset": -1.0,
            "primary_capsules": 2,
            "primary_dim": 4,
            "dropout": 0.5,
        },
    ),
    Case(
        layers.ConvCapsule1DTranspose,
        SEQUENCE,
        {**SIZES, "kernel_size": (4,), "strides": (3,), "share_weights": True},
    ),
    Case(
        layers.ConvCapsule2DTranspose,
        GRID,
        {**SIZES, **WEIGHT_OPTIONS, "kernel_size": (4, 3), "strides": (2, 2), "padding": "same"},
    ),
    Case(
        layers.ConvCapsule3DTranspose,
        Values((2, 3, 2, 2, 3)),
        {**SIZES, "kernel_size": (2, 2, 3), "strides": (2, 1, 2), "initial_gain": 1.0},
    ),
    Case(
        kc.CapsuleLayer,
        VECTORS,
        {**SIZES, "use_bias": True, "routing": DynamicRouting(agreement="cosine")},
        "cosine",
    ),
    Case(models.capsule_segmenter, Values((18, 13, 2)), _segmenter((18, 13, 2))),
    Case(
        models.capsule_segmenter,
        Values((9, 8, 1)),
        {
            **_segmenter((9, 8, 1)),
            "preset": "segcaps",
            "decoder": True,
            "routing": DynamicRouting(2),
        },
        "segcaps",
    ),
    Case(
        models.capsule_segmenter,
        Values((7, 8, 9, 1)),
        {**_segmenter((7, 8, 9, 1)), "filters": 1, "preset": "ucaps", "class_weight": (1, 2, 3)},
        "ucaps",
    ),
    Case(
        models.CapsuleSegmenter,
        Values((5, 4, 2)),
        {
            "network": Fresh(_pixel_capsules),
            "grid": (5, 4),
            "side_multiple": 2,
            "default_loss": "margin",
            "class_weight": (1.0, 2.0, 0.5),
            "ignore_class": 255,
            "class_names": ("a", "b", "c"),
            "image_size": (10, 8),
            "mask_values": {"0": 0, "#ff0000": 1},
        },
    ),
    Case(
        models.signal_capsnet,
        Values((60, 2)),
        {**MODEL_SIZES, "input_shape": (60, 2), "mask_zero": True, "dropout": 0.5},
    ),
    Case(
        models.StackedCapsuleAutoencoder,
        Values((7, 6, 3)),
        {**PART_SIZES, **OBJECT_SIZES, "background": (0.9, 1.0, 0.2)},
        "on_paper",
    ),
    *(
        Case(layer, inputs, {**sizes, "routing": routing}, variant)
        for variant, routing in LATER_ROUTINGS.items()
        for layer, inputs, sizes in [
            (kc.CapsuleLayer, GRID, {**SIZES, "use_bias": True}),
            (layers.ConvCapsule2D, IMAGE, {**SIZES, "kernel_size": (2, 2), "padding": "same"}),
            (layers.MatrixConvCapsule2D, matrices(4, 3, 2), {**TYPES, "kernel_size": (2, 2)}),
        ]
    ),
    Case(layers.MultiInterestCapsules, VECTORS, {**INTERESTS, "cosine_scale": 4.0, "seed": 3}),
    Case(
        layers.MultiInterestCapsules,
        VECTORS,
        {**INTERESTS, **KERNEL_OPTIONS, "iterations": 2, "agreement": "dot", "adaptive": True},
        "adaptive",
    ),
]

NOT_CASES = {
    "CapsuleClusterer": "does not train; tests/models/stacked/test_clusterer.py checks it",
    "SignalClassifier": "what `signal_capsnet` builds",
    "predict_mask": "a function; tests/models/segmenters checks it",
    "compact_cnn": "a baseline of stock layers; test_overlapping_objects.py checks its size",
    "StackedPreset": "a dataclass",
    "stacked_preset": "gives a dataclass; tests/models/stacked trains each",
    "Gaussians": "what `Votes` gives; tests/routing/test_votes.py checks it",
    "Routing": "abstract; tests/routing/test_custom.py checks a subclass",
    "RoutingResult": "a dataclass",
    "Votes": "abstract; tests/routing/test_votes.py checks every form",
}
