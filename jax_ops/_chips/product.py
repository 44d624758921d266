"""The Ascend product families and the names that they go by."""

import enum
import re
from typing import Any

from jax_ops._errors import ArgumentError


class Product(enum.StrEnum):
    """A family of Ascend products. `Product(name)` takes a family, manual or SoC name, any case."""

    A3 = "A3"
    A2 = "A2"
    TRAINING = "Training"
    INFERENCE = "Inference"
    A2_200I_500 = "200I/500"

    @property
    def manual_name(self) -> str:
        return _NAMES[self][0]

    @property
    def socs(self) -> tuple[str, ...]:
        """The SoC names of the family, the stem that they share first."""
        _, stem, suffixes = _NAMES[self]
        return tuple(f"Ascend{stem}{suffix}" for suffix in ("", *suffixes.split()))

    @classmethod
    def _missing_(cls, value: Any) -> "Product":
        # The manuals join the names of one family: "Atlas A2 training/Atlas A2 inference".
        names = re.split(r"/(?=\s*atlas)", value, flags=re.I) if isinstance(value, str) else []
        found = {_SPELLINGS.get(_normal(name)) for name in names}
        if len(found) == 1 and (product := found.pop()):
            return product
        known = ", ".join(f"{product.value!r} ({product.socs[1]})" for product in cls)
        raise ArgumentError(f"Unknown product {value!r}. Use a family or one of its SoCs: {known}.")


# The name in the manuals, the stem of the SoC names, and their endings.
_NAMES = {
    Product.A3: ("Atlas A3 training / inference", "910_93", "91 92 81 82 72 61"),
    Product.A2: ("Atlas A2 training / inference", "910B", "1 2 2C 3 4 4-1"),
    Product.TRAINING: ("Atlas training series", "910", "A ProA ProB PremiumA"),
    Product.INFERENCE: ("Atlas inference series", "310P", "1 2 3 4"),
    Product.A2_200I_500: ("Atlas 200I/500 A2 inference", "310B", "1 2 3 4"),
}


# Words that tell no family from another, and those of the Chinese manuals that do.
_FILLERS = re.compile(r"\s+|^\s*ascend|atlas|series|products?|系列|产品")
_TRANSLATIONS = {"训练": "training", "推理": "inference"}


def _normal(name: str) -> str:
    for chinese, english in _TRANSLATIONS.items():
        name = name.replace(chinese, english)
    return _FILLERS.sub("", name.lower())


_OTHER_NAMES = {
    Product.A3: ("A3 training", "A3 inference"),
    Product.A2: ("A2 training", "A2 inference", "800I A2", "800I A2 inference"),
    Product.A2_200I_500: ("200I/500 A2",),
}
_SPELLINGS = {
    _normal(name): product
    for product in Product
    for name in (
        *(product.value, product.name, product.manual_name),
        *(*product.socs, *_OTHER_NAMES.get(product, ())),
    )
}
