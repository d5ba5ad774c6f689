"""The LLM workloads: a causal model from Hugging Face, fine-tuned on a folder of text."""

from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray
from torch import nn

from .language_model import LanguageModel, windows_of
from .workload import DataError, Schedule

_CONTEXT, _RATE, _RANK = 256, 2e-4, 32
# Of a long text, this many evenly spaced passages of this many characters are used.
_MOST_PASSAGES, _PASSAGE = 256, 40_000
# With fewer windows, some client would have none once the test's are held out.
_FEWEST_WINDOWS = 64


class Llm(LanguageModel):
    """Every weight trains, or else LoRA's adapters on the query and value matrices.

    ``model`` is a name on the Hub, or a folder. A GPU computes in bfloat16.
    """

    local_steps = 10

    def __init__(
        self, model: str, text: Path, schedule: Schedule, seed: int, device: str, *, lora: bool
    ) -> None:
        try:
            tokens = _tokens(text, model)
            dtype = torch.bfloat16 if lora and device != "cpu" else torch.float32
            base = transformers.AutoModelForCausalLM.from_pretrained(model).to(dtype)
        except OSError as error:
            raise DataError(f"could not load {model} and the text in {text}: {error}") from error
        super().__init__(windows_of(tokens, _CONTEXT, device), _RATE, schedule, seed)
        self.batch_size = 4 if lora else 8
        self._build(lambda: _with_adapters(base) if lora else base, device)

    def _surprise(self, windows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(windows.device.type, torch.bfloat16, windows.is_cuda, False):
            logits = self._network(input_ids=windows[:, :-1]).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def _with_adapters(base: nn.Module) -> nn.Module:
    config = peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK)
    adapted: nn.Module = peft.get_peft_model(base, config)
    return adapted


def _tokens(folder: Path, model: str) -> NDArray[np.int64]:
    """Read the .txt files in a folder and beneath it, in the order of their names."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".txt")
    text = "\n".join(path.read_text("utf-8-sig", "replace") for path in files)
    starts = range(0, len(text), max(len(text) // _MOST_PASSAGES, _PASSAGE))
    passages = [text[start : start + _PASSAGE] for start in starts] or [""]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = np.concatenate(
        tokenizer(passages, verbose=False)["input_ids"], dtype=np.int64, casting="unsafe"
    )
    if len(tokens) < (needed := _FEWEST_WINDOWS * (_CONTEXT + 1)):
        raise DataError(
            f"the .txt files in {folder} hold {len(tokens):,} tokens of the {needed:,} needed"
        )
    return tokens
