"""The GPT workloads: a byte-level transformer of 7.4 million values, on torch's own source files.

It is pretrained on the Python files, and the fine-tunes adapt it to the C++ headers.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fedcomp._output import replacing

from .cache import cache_folder
from .language_model import BETAS, LanguageModel, cosine, windows_of
from .transformer import Transformer
from .workload import Schedule

_WIDTH, _HEAD_WIDTH, _LAYERS, _CONTEXT = 384, 64, 4, 256
_RANK, _ADAPTER_GAIN = 16, 2
_BATCH_BYTES, _MOST_OF_A_FILE = 2048, 60_000
_PRETRAINING_STEPS, _PRETRAINING_BATCH, _PRETRAINING_RATE, _WARM_UP = 3000, 64, 2e-3, 200


class Recipe(NamedTuple):
    rate: float
    local_steps: int = 20
    is_pretrained: bool = True
    has_adapters: bool = False
    context: int = _CONTEXT


RECIPES = {
    # With a long context, it would not leave its first plateau within the run.
    "gpt-scratch": Recipe(1e-3, is_pretrained=False, context=64),
    "gpt-finetune": Recipe(3e-4),
    "gpt-lora": Recipe(1e-3, local_steps=10, has_adapters=True),
    "gpt-short": Recipe(5e-5),
}


class Gpt(LanguageModel):
    """It computes in bfloat16."""

    def __init__(self, recipe: Recipe, schedule: Schedule, seed: int, device: str = "cpu") -> None:
        suffix = ".h" if recipe.is_pretrained else ".py"
        super().__init__(_corpus(suffix, recipe.context, device), recipe.rate, schedule, seed)
        self._recipe = recipe
        self.local_steps, self.batch_size = recipe.local_steps, _BATCH_BYTES // recipe.context
        self._build(lambda: self._new_network(device), device)

    def _new_network(self, device: str) -> nn.Module:
        network = _drawn(self._recipe.context)
        if self._recipe.is_pretrained:
            with np.load(pretrain(device)) as saved:
                network.load_state_dict({name: torch.tensor(x) for name, x in saved.items()})
        if self._recipe.has_adapters:
            network.requires_grad_(requires_grad=False)
            for block in network.blocks:
                for name, layer in block.named_children():
                    setattr(block, name, _Adapted(layer))
        return network

    def _surprise(self, windows: torch.Tensor) -> torch.Tensor:
        return _loss(self._network, windows)


def pretrain(device: str) -> Path:
    """Return the file of the pretrained model, having trained it unless it is there."""
    path = cache_folder() / "gpt-pretrained.npz"
    if path.exists():
        return path
    windows, _ = _corpus(".py", _CONTEXT, device)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = _drawn(_CONTEXT).to(device)
        batches = torch.randint(len(windows), (_PRETRAINING_STEPS, _PRETRAINING_BATCH)).to(device)
    optimizer = torch.optim.Adam(network.parameters(), betas=BETAS, fused=True)
    for step, batch in enumerate(batches):
        share = min((step + 1) / _WARM_UP, 1) * cosine(step / _PRETRAINING_STEPS)
        optimizer.param_groups[0]["lr"] = _PRETRAINING_RATE * share
        torch.autograd.backward(_loss(network, windows[batch]))
        optimizer.step()
        optimizer.zero_grad()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        arrays = {name: x.cpu().numpy() for name, x in network.state_dict().items()}
        np.savez(partial, allow_pickle=False, **arrays)
    return path


class _Adapted(nn.Module):
    """A frozen layer plus a product of two thin ones, the second of which starts at zero."""

    def __init__(self, frozen: nn.Module) -> None:
        super().__init__()
        assert isinstance(frozen, nn.Linear)
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, _RANK, bias=False)
        self.up = nn.Linear(_RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.frozen(x) + _ADAPTER_GAIN * self.up(self.down(x))
        return result


def _drawn(context: int) -> Transformer:
    network = Transformer(256, context, _WIDTH, _WIDTH // _HEAD_WIDTH, _LAYERS)
    for layer in network.modules():
        if isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=0.05)
        elif isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.5 / math.sqrt(layer.in_features))
    return network


def _loss(network: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    with torch.autocast(windows.device.type, torch.bfloat16, cache_enabled=False):
        loss: torch.Tensor = network(windows)
    return loss


def _corpus(suffix: str, context: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    files = sorted(Path(torch.__file__).parent.rglob(f"*{suffix}"))
    text = b"".join(path.read_bytes()[:_MOST_OF_A_FILE] for path in files)
    return windows_of(np.frombuffer(text, np.uint8), context, device)
