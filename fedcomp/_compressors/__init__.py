"""The compressors. Importing this package registers the built-in names."""

from . import casts, entropy, feedback, lowrank, recipes, rules, sketch, sparse
from .summable import recipes as summable_recipes

__all__ = [
    "casts",
    "entropy",
    "feedback",
    "lowrank",
    "recipes",
    "rules",
    "sketch",
    "sparse",
    "summable_recipes",
]
