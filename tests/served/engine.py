"""Run by test_vllm.py, in a process for each engine: `python -m tests.served.engine JSON`. It prints its findings."""

import json
import sys

import torch
from PIL import Image

HAS_GPU = torch.cuda.is_available()
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SETTINGS = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**27}
if not HAS_GPU:
    ENVIRONMENT |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TRITON_INTERPRET": "1"}
    ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""  # With this, vLLM accepts a Triton that has no driver.
    SETTINGS |= {
        "worker_cls": "tests.served.on_cpu.Worker",
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
        "enforce_eager": True,
    }
NEW_TOKENS = 6


def facts(worker):
    model = worker.model_runner.get_model()
    return {
        "class": type(model).__name__,
        "draft_inputs": getattr(worker, "draft_inputs", None),
        "modules": sorted({type(module).__name__ for module in model.modules()}),
        "dtypes": sorted({str(p.dtype) for name, p in model.named_parameters() if "_hc." in name}),
        "backends": [name for name in ("cpu", "triton") if f"hf_mhc.kernels.{name}" in sys.modules],
        "imported": [name for name in sys.modules if name.startswith(("hf_mhc", "peft", "datasets", "trl"))],
    }


def record_draft_inputs(worker, layers):
    """Ask for these layers' inputs as EAGLE-3 does, and keep them. Without a draft model, the runner takes none."""
    model = worker.model_runner.get_model()
    model.set_aux_hidden_state_layers(tuple(layers))
    worker.draft_inputs = []

    def keep(module, args, output):
        worker.draft_inputs.append([each.tolist() for each in output[1]])
        return output[0]

    model.register_forward_hook(keep)


def as_request(prompt):
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    return {"prompt": prompt["prompt"], "multi_modal_data": {"image": Image.open(prompt["image"])}}


def main(model, rounds, adapters=(), draft_layers=(), **settings):
    """Each round is a batch of prompts."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    engine = LLM(model, **SETTINGS | settings)
    if draft_layers:
        engine.collective_rpc(record_draft_inputs, args=(draft_layers,))
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True, detokenize=False)

    def answers(prompts, **others):
        return [
            {
                "tokens": list(result.outputs[0].token_ids),
                "logprobs": [next(iter(each.values())).logprob for each in result.outputs[0].logprobs],
                "cached": result.num_cached_tokens,
            }
            for result in engine.generate(list(map(as_request, prompts)), greedy, **others)
        ]

    found = {"answers": [each for prompts in rounds for each in answers(prompts)], "adapters": []}
    for number, path in enumerate(adapters, 1):
        request = LoRARequest(str(number), number, path)
        try:
            engine.llm_engine.add_lora(request)
            found["adapters"].append(answers(rounds[0], lora_request=request))
        except Exception as error:
            found["adapters"].append(str(error))
    return found | engine.collective_rpc(facts)[0]


if __name__ == "__main__":
    print("FOUND", json.dumps(main(**json.loads(sys.argv[1]))))
