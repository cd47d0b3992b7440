"""Turning sentences into word numbers."""

import string
import warnings
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import keras
import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.backend import tensorflow
from keras_capsules._common.types import Array, Config, Tensor

# As in `TextVectorization`: padding is 0, and an unknown word is 1.
_RESERVED = ["", "[UNK]"]
_UNKNOWN = 1
_DEFAULT_RULES = {
    "standardize": "lower_and_strip_punctuation",
    "split": "whitespace",
    "ngrams": None,
}
_PUNCTUATION = string.punctuation.encode()
_ALLOWED = "a list of words, an adapted `TextVectorization` that gives integers, or a token count"


class Tokenizer:
    """Holds a `TextVectorization` out of Keras's sight, where it would forbid XLA and export.

    Attributes:
        size: The number of tokens, padding included.
    """

    def __init__(self, vocabulary: Any, max_words: int) -> None:
        self.max_words = max_words
        self._options: Config | None = None
        if isinstance(vocabulary, Integral) and int(vocabulary) >= len(_RESERVED):
            self.size = int(vocabulary)
            return
        if isinstance(vocabulary, np.ndarray):
            vocabulary = vocabulary.tolist()
        self._options = _options_of(vocabulary)
        self.size = len(self.words)
        if isinstance(vocabulary, list | tuple):
            self._check_words_can_occur()

    @property
    def config(self) -> int | Config:
        """What makes this tokenizer again."""
        if self._options is None:
            return self.size
        serialize = keras.saving.serialize_keras_object
        return {name: serialize(value) for name, value in self._options.items()}

    @property
    def words(self) -> list[str]:
        if self._options is None:
            fix = "Pass the words themselves, or give sentences and word vectors by token number."
            raise invalid("vocabulary", "more than a count, to read words", self.size, fix)
        return [*_RESERVED, *self._options["vocabulary"]]

    def __call__(self, sentences: Any) -> Tensor:
        """Returns `(batch, max_words)` numbers, cut or padded."""
        if not hasattr(sentences, "get_shape"):
            sentences = np.asarray(sentences, object)
            if wrong := [each for each in sentences.flat if not isinstance(each, str | bytes)]:
                raise invalid("sentence", "strings alone, or token numbers alone", wrong[0])
        if len(sentences.shape) == 0 or tuple(sentences.shape[1:]) not in [(), (1,)]:
            raise ValueError(
                "`sentence` must hold one string for each clip, as in `['the red ball']`. "
                f"Received: strings of shape {tuple(sentences.shape)}."
            )
        if isinstance(sentences, np.ndarray) and self._has_default_rules:
            return self._tokens_of(sentences.ravel())
        return keras.ops.cast(self._layer(sentences), "int32")

    def table(self, word_vectors: Any) -> Array:
        """Returns a vector for each token. Words that a mapping lacks get zeros."""
        if not hasattr(word_vectors, "shape") and not isinstance(word_vectors, list | tuple):
            is_mapping = hasattr(word_vectors, "__contains__") and not isinstance(word_vectors, str)
            found = {
                row: np.asarray(word_vectors[word], "float32")
                for row, word in enumerate(self.words)
                if is_mapping and word in word_vectors
            }
            if len(shapes := {each.shape for each in found.values()}) != 1:
                raise ValueError(
                    "`word_vectors` must map words of the vocabulary to vectors of one length. "
                    f"Received: {len(found)} such words, with the shapes {sorted(shapes)}."
                )
            self._warn_of_missing_words(found)
            zeros = np.zeros(shapes.pop())
            word_vectors = [found.get(row, zeros) for row in range(self.size)]
        table = np.asarray(word_vectors, "float32")
        if table.ndim != 2 or len(table) != self.size or not np.isfinite(table).all():
            raise ValueError(
                f"`word_vectors` must be a finite array of shape ({self.size}, dim), whose first "
                "two rows stand for padding and unknown words, or a mapping from words to "
                f"vectors. Received: shape {table.shape}."
            )
        return table

    @property
    def _has_default_rules(self) -> bool:
        options = self._options or {}
        return all(options.get(name, rule) == rule for name, rule in _DEFAULT_RULES.items())

    @cached_property
    def _numbers(self) -> dict[bytes, int]:
        return {word.encode(): number for number, word in enumerate(self.words)}

    def _tokens_of(self, sentences: Array) -> Array:
        """Does what `TextVectorization` does by default, which would need TensorFlow."""
        numbers, tokens = self._numbers, np.zeros((len(sentences), self.max_words), "int32")
        for row, sentence in zip(tokens, sentences, strict=True):
            # Work on bytes, since TensorFlow lowers and splits only ASCII characters.
            text = sentence if isinstance(sentence, bytes) else sentence.encode()
            words = text.lower().translate(None, _PUNCTUATION).split()[: self.max_words]
            row[: len(words)] = [numbers.get(word, _UNKNOWN) for word in words]
        return tokens

    @cached_property
    def _layer(self) -> keras.layers.TextVectorization:
        words = self.words[len(_RESERVED) :]
        options = {**(self._options or {}), "vocabulary": words}
        # The first use may be inside a `tf.data` function, which the layer's table must outlive.
        with tensorflow("`TextVectorization`").init_scope():
            return keras.layers.TextVectorization(output_sequence_length=self.max_words, **options)

    def _warn_of_missing_words(self, found: Mapping[int, Array]) -> None:
        words, rows = self.words, range(len(_RESERVED), self.size)
        if missing := [words[row] for row in rows if row not in found]:
            warnings.warn(
                f"`word_vectors` lacks {len(missing)} of the {len(rows)} words, such as "
                f"{missing[:5]}. They get zeros, as an unknown word does.",
                stacklevel=5,
            )

    def _check_words_can_occur(self) -> None:
        words = self.words[len(_RESERVED) :]
        for number, (word, row) in enumerate(zip(words, np.asarray(self(words)), strict=True)):
            if row[0] != number + len(_RESERVED):
                fix = "For other rules, pass a `TextVectorization` with your own `standardize`."
                allowed = "single words in lower case and without punctuation, as they are read"
                raise invalid("vocabulary", allowed, word, fix)


def holds_text(sentences: Any) -> bool:
    if hasattr(sentences, "get_shape") or keras.backend.is_keras_tensor(sentences):
        return bool(keras.backend.standardize_dtype(sentences.dtype) == "string")
    dtype = getattr(sentences, "dtype", None)
    if dtype is None:
        return any(isinstance(each, str | bytes) for each in keras.tree.flatten(sentences))
    # torch has no strings, and its dtypes no kind.
    return getattr(dtype, "kind", None) in ("O", "S", "U", "T")


def _options_of(vocabulary: Any) -> Config:
    if isinstance(vocabulary, Mapping) and isinstance(vocabulary.get("vocabulary"), list):
        # Deserialize now, while the custom objects of `load_model` are still in scope.
        load = keras.saving.deserialize_keras_object
        return {name: load(value) for name, value in vocabulary.items()}
    options: Config = {}
    words = vocabulary
    if isinstance(vocabulary, keras.layers.TextVectorization):
        given = vocabulary.get_config()
        words = vocabulary.get_vocabulary() if given["output_mode"] == "int" else None
        options = {name: given[name] for name in _DEFAULT_RULES}
    if not isinstance(words, list | tuple) or not all(isinstance(each, str) for each in words):
        raise invalid("vocabulary", _ALLOWED, vocabulary)
    words = [str(each) for each in words if each not in _RESERVED]
    if not words or len(set(words)) < len(words):
        fix = "Remove repeats, or call `adapt(sentences)` on the `TextVectorization` first."
        raise invalid("vocabulary", "one or more words, all different", words[:10], fix)
    return {**options, "vocabulary": words}
