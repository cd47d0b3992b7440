"""Groups whose elements serve as poses. They hold no weights."""

from keras_capsules.groups._general_linear import GeneralLinear
from keras_capsules.groups._group import Group
from keras_capsules.groups._product import Product
from keras_capsules.groups._so2 import SO2
from keras_capsules.groups._so3 import SO3
from keras_capsules.groups._translation import Translation

__all__ = ["SO2", "SO3", "GeneralLinear", "Group", "Product", "Translation"]
