"""The model and its data. Nothing here knows about compression."""

import functools
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WINDOW, _BATCH, _ONE_HELD_OUT_IN = 48, 4, 100


@functools.cache
def model(name: str, rank: int) -> Any:
    """The base is frozen, so one copy serves every message of a process."""
    base = AutoModelForCausalLM.from_pretrained(name)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return get_peft_model(base, config).to(DEVICE)


@functools.cache
def windows(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return Python's language reference, which every installation has: to train, and to test."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = "\n".join(sorted(set(topics.values())))
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // _WINDOW * _WINDOW].reshape(-1, _WINDOW).to(DEVICE)
    is_held_out = torch.arange(len(rows)) % _ONE_HELD_OUT_IN == 0
    return rows[~is_held_out], rows[is_held_out]


def train(network: Any, rows: torch.Tensor, steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW([x for x in network.parameters() if x.requires_grad], rate)
    network.train()
    for batch in rows[torch.randint(len(rows), (steps, _BATCH))]:
        network(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def loss(network: Any, rows: torch.Tensor) -> float:
    network.eval()
    with torch.no_grad():
        return float(network(input_ids=rows, labels=rows).loss)
