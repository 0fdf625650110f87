"""How much a load and one forward pass add to a new process's peak resident memory (Linux), plain and with mHC."""

import multiprocessing
import resource
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (imported before measuring)

from hf_mhc import MHCForCausalLM


def measure(loader: type[AutoModelForCausalLM | MHCForCausalLM], name: str) -> None:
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
