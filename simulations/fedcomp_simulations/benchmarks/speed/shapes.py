"""The tensors of the models that rounds are timed on."""

import math
from typing import TypeAlias

from fedcomp._arrays.tensors import Shape

Shapes: TypeAlias = dict[str, Shape]

# SmolLM2-135M's configuration, and the rank of the adapters that the llm-lora workload trains.
_LAYERS, _WIDTH, _KEY_WIDTH, _HIDDEN, _VOCABULARY, _RANK = 30, 576, 192, 1536, 49_152, 32
# Llama's layers have 13 squares of their width, which is at most that of the 1.1B model.
_SQUARES, _WIDEST, _FEWEST_LAYERS = 13, 2048, 4
VALUES_IN_A_WIDE_LAYER = _SQUARES * _WIDEST**2


def language_model() -> Shapes:
    """SmolLM2-135M's 272 tensors."""
    shapes: Shapes = {"embedding": (_VOCABULARY, _WIDTH), "norm": (_WIDTH,)}
    for layer in range(_LAYERS):
        shapes |= _layer(layer, _WIDTH, _KEY_WIDTH, _HIDDEN) | {f"{layer}.norm2": (_WIDTH,)}
    return shapes


def adapters() -> Shapes:
    """LoRA's two matrices for two of the square ones in each of its layers: 120 tensors."""
    pair = {"A": (_RANK, _WIDTH), "B": (_WIDTH, _RANK)}
    return {f"{n}.{x}.{y}": pair[y] for n in range(_LAYERS) for x in "qo" for y in pair}


def llama(values: int) -> Shapes:
    """Layers of Llama's proportions, with about this many values in all."""
    width = min(max(math.isqrt(values // _SQUARES // _FEWEST_LAYERS), 8), _WIDEST)
    shapes: Shapes = {}
    for layer in range(max(round(values / _SQUARES / width**2), 1)):
        shapes |= _layer(layer, width, width, 3 * width)
    return shapes


def _layer(number: int, width: int, key_width: int, hidden: int) -> Shapes:
    heights = {"q": width, "k": key_width, "v": key_width, "o": width, "up": hidden, "gate": hidden}
    shapes: Shapes = {name: (height, width) for name, height in heights.items()}
    shapes |= {"down": (width, hidden), "norm": (width,)}
    return {f"{number}.{name}": shape for name, shape in shapes.items()}
