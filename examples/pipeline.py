"""Train a tiny mHC model in a pipeline, with one stage for each process, and save it whole.

torchrun --nproc-per-node 2 examples/pipeline.py out/pipelined
"""

import sys

import torch
from torch import distributed
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import LlamaConfig

import hf_mhc

VOCABULARY, RATE = 64, 8e-3


def build() -> hf_mhc.MHCForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    return hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(LlamaConfig(vocab_size=VOCABULARY, **sizes)))


def main(folder: str) -> None:
    distributed.init_process_group()
    index, count = distributed.get_rank(), distributed.get_world_size()
    device = (
        torch.device("cuda", index % torch.cuda.device_count()) if torch.cuda.is_available() else torch.device("cpu")
    )
    torch.cuda.set_device(device if device.type == "cuda" else -1)

    model = build()
    stage = PipelineStage(hf_mhc.pipeline_stage(model, index, count).to(device), index, count, device)
    schedule = Schedule1F1B(stage, 4, lambda logits, ids: model.loss_function(logits, ids, VOCABULARY))
    optimizer = hf_mhc.muon(model, RATE)

    # Every process sees the same batch. The first stage reads it, and the last one scores it.
    ids = torch.arange(8 * 16, device=device).view(8, 16) % VOCABULARY
    for step in range(20):
        losses: list[torch.Tensor] = []
        schedule.step(*([ids] if index == 0 else []), target=ids, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        if losses:
            print(f"step {step}: loss {torch.stack(losses).mean():.3f}")

    parts = [{} for _ in range(count)]
    distributed.gather_object(model.cpu().state_dict(), parts if index == 0 else None)
    if index == 0:
        whole = build()
        whole.load_state_dict({key: value for part in parts for key, value in part.items()})
        whole.save_pretrained(folder)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
