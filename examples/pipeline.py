"""Train a tiny mHC model with pipeline parallelism, one stage for each process, and save the whole model.

torchrun --nproc-per-node 2 examples/pipeline.py out/pipelined
"""

import sys

import torch
from torch import distributed
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import LlamaConfig

import hf_mhc

VOCABULARY = 64
LEARNING_RATE = 8e-3
MICROBATCHES = 4


def build() -> hf_mhc.MHCForCausalLM:
    """Return the whole model. The fixed seed gives every process the same weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    return hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(LlamaConfig(vocab_size=VOCABULARY, **sizes)))


def main(folder: str) -> None:
    distributed.init_process_group()
    index, count = distributed.get_rank(), distributed.get_world_size()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", index % torch.cuda.device_count())
        torch.cuda.set_device(device)

    model = build()
    # `pipeline_stage` removes from the model the layers that belong to other stages.
    stage = PipelineStage(hf_mhc.pipeline_stage(model, index, count).to(device), index, count, device)
    schedule = Schedule1F1B(stage, MICROBATCHES, lambda logits, ids: model.loss_function(logits, ids, VOCABULARY))
    optimizer = hf_mhc.muon(model, LEARNING_RATE)

    # Every process sees the same batch. The first stage takes it as its input, and the last one as its target.
    ids = torch.arange(8 * 16, device=device).view(8, 16) % VOCABULARY
    inputs = [ids] if index == 0 else []
    for step in range(20):
        losses: list[torch.Tensor] = []
        schedule.step(*inputs, target=ids, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        if losses:  # Only the last stage computes the loss.
            print(f"step {step}: loss {torch.stack(losses).mean():.3f}")

    # A stage cannot be saved by itself, so the first process gathers all stages' weights into a whole model.
    stage_weights = [{} for _ in range(count)]
    distributed.gather_object(model.cpu().state_dict(), stage_weights if index == 0 else None)
    if index == 0:
        whole = build()
        whole.load_state_dict({key: value for weights in stage_weights for key, value in weights.items()})
        whole.save_pretrained(folder)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
