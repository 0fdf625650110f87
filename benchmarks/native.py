"""What `fuse` saves: `python -m benchmarks.native FILE.csv`. The weights are random."""

import sys
import tempfile
from pathlib import Path

import pandas
import torch
from transformers import AutoConfig

from hf_mhc.app.bench import BENCHMARKS, Settings

THREADS = 2
# Transformers' defaults for these are the real models' sizes.
TYPES = ("deepseek_v4", "glm5_next", "hy_v4", "qwen4")
# A DeepSeek-V4 of about 100M parameters.
SMALL = {
    "vocab_size": 16384, "hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "head_dim": 128,
    "q_lora_rank": 256, "o_lora_rank": 128, "o_groups": 2, "index_n_heads": 4, "moe_intermediate_size": 448,
    "n_routed_experts": 8, "num_experts_per_tok": 2,
}  # fmt: skip

if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(str(Path(scratch, "config.json")), torch.device("cpu"), rounds=9, memory_tokens=512)
        for name in TYPES:
            AutoConfig.for_model(name).save_pretrained(scratch)
            rows += [{"model": name} | figure._asdict() for figure in BENCHMARKS["sublayer"](settings)]
        AutoConfig.for_model("deepseek_v4", **SMALL).save_pretrained(scratch)
        for measure in ("train", "decode", "memory"):
            rows += [{"model": "small deepseek_v4"} | figure._asdict() for figure in BENCHMARKS[measure](settings)]
    pandas.DataFrame(rows).to_csv(sys.argv[1], index=False, float_format="%.4g")
