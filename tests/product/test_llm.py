"""The LLM workloads, on a tiny model of Llama's architecture that is made here."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from fedcomp_simulations.benchmarks import experiment
from fedcomp_simulations.workloads import catalog
from fedcomp_simulations.workloads.workload import DataError

WORDS = [f"w{i}" for i in range(40)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Return a model and a text, in which each word mostly follows the one before."""
    model, text = map(tmp_path_factory.mktemp, ("model", "text"))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    steps = np.random.default_rng(0).choice([1, 1, 1, 2], 20_000)
    (text / "a.TXT").write_text(" ".join(WORDS[i % 40] for i in np.cumsum(steps)), "utf-8-sig")
    return {"model": str(model), "text": text}


@pytest.mark.parametrize("name", catalog.LLM)
def test_it_learns_as_without_compression(name, folders):
    workloads = [catalog.build(name, 0, rounds=2, **folders) for _ in range(2)]
    plain, ours = map(experiment.run, workloads, (None, {"seed": 0}), [lambda: None] * 2)
    assert all(("lora" in key) == (name == "llm-lora") for key in workloads[0].initial_model())
    gain = plain.quality[0] - plain.final_quality
    assert abs(ours.final_quality - plain.final_quality) < gain / 10
    assert ours.total_bytes < plain.total_bytes / 2


def test_too_little_text_is_named(folders, tmp_path):
    with pytest.raises(DataError, match="hold 0 tokens of the 16,448 needed"):
        catalog.build("llm-lora", 0, model=folders["model"], text=tmp_path)
