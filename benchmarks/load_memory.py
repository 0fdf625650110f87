"""How much a load and one forward pass add to a new process's peak resident memory (Linux), plain and with mHC."""

import multiprocessing
import resource
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_mhc import MHCConfig, MHCForCausalLM


def measure(loader: type[AutoModelForCausalLM | MHCForCausalLM], name: str) -> None:
    # Each first runs a tiny model, so that the kernels' code is loaded before measuring.
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "vocab_size": 8,
    }
    with torch.no_grad():
        MHCForCausalLM(MHCConfig(LlamaConfig(**sizes)))(torch.tensor([[1]]))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = loader.from_pretrained(name)
    # Weights are mapped from their file, and count only once they are read.
    with torch.no_grad():
        model(torch.tensor([[1]]))
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10
    print(f"{loader.__name__}: peak {peak:.0f} MiB, weights {model.get_memory_footprint() / 2**20:.0f} MiB")


if __name__ == "__main__":
    for each in (AutoModelForCausalLM, MHCForCausalLM):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(each, sys.argv[1]))
        process.start()
        process.join()
