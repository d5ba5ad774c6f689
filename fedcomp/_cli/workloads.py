"""The options of commands that train a workload."""

import argparse
import importlib
from pathlib import Path
from typing import Any

from fedcomp_simulations.workloads import catalog
from fedcomp_simulations.workloads.workload import DataError, Workload

from .errors import UsageError, positive, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=positive, help="instead of the workload's own number")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where PyTorch trains")
    add("--data", type=Path, metavar="FOLDER", help="where Fashion-MNIST's IDX files are")
    add("--download", action="store_true", help="fetch Fashion-MNIST if it is missing")
    add("--text", type=Path, metavar="FOLDER", help="the .txt files for llm-lora and llm-full")
    add("--model", help=f"their name on Hugging Face, or folder; default: {catalog.DEFAULT_LLM}")


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for ``catalog.build``."""
    keys = "rounds", "device", "data", "download", "text", "model"
    return {key: getattr(arguments, key) for key in keys}


def check(name: str, seed: int, arguments: argparse.Namespace) -> None:
    require("sim", "training a workload", "sklearn")
    if not 0 <= seed < 2**63:
        raise UsageError(f"a seed must be from 0 to 2^63 - 1, not {seed}")
    if name != "digits":
        require("torch", f"the {name} workload", "torch")
        if arguments.device == "cuda" and not importlib.import_module("torch").cuda.is_available():
            raise UsageError("--device cuda: torch finds no GPU")
    if name == "finetune":
        require("bench", "the finetune workload", "huggingface_hub")
    if name in catalog.LLM:
        require("lora", f"the {name} workload", "peft")
        if not (arguments.text and arguments.text.is_dir()):
            raise UsageError(f"{name} needs --text, with a folder of .txt files to train on")


def build(name: str, seed: int, arguments: argparse.Namespace) -> Workload:
    check(name, seed, arguments)
    try:
        return catalog.build(name, seed, **options(arguments))
    except (DataError, ValueError) as error:
        raise UsageError(error) from error
