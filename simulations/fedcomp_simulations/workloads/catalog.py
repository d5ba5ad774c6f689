"""The workloads by name. Importing this needs neither torch nor any data."""

from dataclasses import replace
from pathlib import Path

from .workload import Schedule, Workload

SCHEDULES = {
    "digits": Schedule(clients=10, per_round=10, rounds=60),
    "silo": Schedule(clients=10, per_round=10, rounds=100),
    "device": Schedule(clients=100, per_round=10, rounds=200),
    "perceptron": Schedule(clients=10, per_round=10, rounds=100),
    "text": Schedule(clients=10, per_round=10, rounds=100),
    "pair": Schedule(clients=2, per_round=2, rounds=100),
    "fedadam": Schedule(clients=10, per_round=10, rounds=100, server_adam=True),
    "finetune": Schedule(clients=4, per_round=4, rounds=30),
    # Their learning rate falls, so the last round is the steadiest.
    "gpt-scratch": Schedule(clients=8, per_round=8, rounds=50, judged_rounds=1),
    "gpt-finetune": Schedule(4, per_round=4, rounds=30, has_checkpoint=True, judged_rounds=1),
    "gpt-lora": Schedule(clients=20, per_round=2, rounds=100, judged_rounds=1),
    "gpt-short": Schedule(clients=20, per_round=2, rounds=10, judged_rounds=1),
    "llm-lora": Schedule(clients=20, per_round=2, rounds=100, judged_rounds=1),
    "llm-full": Schedule(4, per_round=4, rounds=20, has_checkpoint=True, judged_rounds=1),
}
PRETRAINED_GPT = "gpt-finetune", "gpt-lora", "gpt-short"
LLM, DEFAULT_LLM = ("llm-lora", "llm-full"), "HuggingFaceTB/SmolLM2-135M-Instruct"
WITHOUT_FASHION = "digits", "text", "gpt-scratch", *PRETRAINED_GPT, *LLM


def build(
    name: str,
    seed: int,
    *,
    rounds: int | None = None,
    device: str = "cpu",
    data: Path | None = None,
    download: bool = False,
    text: Path = Path(),
    model: str | None = None,
) -> Workload:
    """``data`` and ``download`` say where Fashion-MNIST comes from.

    ``text`` and ``model`` are for the LLM workloads.
    """
    schedule = replace(SCHEDULES[name], rounds=rounds or SCHEDULES[name].rounds)
    if name == "digits":
        from .digits import Digits

        return Digits(schedule, seed)
    if name == "text":
        from .text import Text

        return Text(schedule, seed, device)
    if name.startswith("gpt-"):
        from .gpt import RECIPES, Gpt

        return Gpt(RECIPES[name], schedule, seed, device)
    if name in LLM:
        from .llm import Llm

        return Llm(model or DEFAULT_LLM, text, schedule, seed, device, lora=name == "llm-lora")
    from . import fashion, fashion_data

    images = fashion_data.load(data, download=download)
    if name == "finetune":
        from .finetune import FineTune

        return FineTune(images, schedule, seed, device)
    if name == "perceptron":
        return fashion.Perceptron(images, schedule, seed, device)
    return fashion.Fashion(images, schedule, seed, device)
