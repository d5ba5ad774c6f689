"""The compressors. Importing this package registers the built-in names."""

from . import casts, entropy, feedback, lowrank, maxnorm_recipes, recipes, rules, sparse

__all__ = [
    "casts",
    "entropy",
    "feedback",
    "lowrank",
    "maxnorm_recipes",
    "recipes",
    "rules",
    "sparse",
]
