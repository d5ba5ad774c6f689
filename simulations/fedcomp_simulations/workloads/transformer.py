"""The causal transformer that the text and GPT workloads share."""

import torch
from torch import nn
from torch.nn import functional


class Transformer(nn.Module):
    """It has no biases and no learnt norms, so every tensor is a matrix."""

    def __init__(self, symbols: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(symbols, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, symbols, bias=False)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the mean loss of predicting each symbol from those before it."""
        x = self.symbols(windows[:, :-1].long()) + self.positions.weight
        logits = self.head(_norm(self.blocks(x))).float()
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long())


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.attend(_norm(x)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.contract(functional.gelu(self.expand(_norm(x))))
        return result


def _norm(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:])
