"""A script that loads checkpoints as someone would who has neither hf-mhc nor its dependencies.

It runs the jobs in `jobs.pt`, each of which names a function of this file, and saves their results in `results.pt`.
"""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    # accelerate stays, since Transformers needs it for a device map. It would import DeepSpeed if it could.
    absent = [
        "hf_mhc",
        "datasets",
        "deepspeed",
        "llvmlite",
        "matplotlib",
        "numba",
        "pandas",
        "peft",
        "pydantic",
        "scipy",
        "sklearn",
        "triton",
        "trl",
        "wrapt",
    ]
    # Importing a module whose entry is None raises an ImportError.
    sys.modules.update(dict.fromkeys(absent))

import torch
import transformers


def observe(model, inputs):
    """Return the outputs, gradients and generated tokens, which must be the same with the package and without."""
    outputs = model(**inputs, output_hidden_states=True)
    outputs[0].float().square().mean().backward()
    found = {"outputs": outputs[0].detach(), "hidden": outputs.hidden_states[2].detach()}
    gradients = (each.grad for name, each in sorted(model.named_parameters()) if "_hc." in name)
    found["gradients"] = torch.cat([each.flatten() for each in gradients if each is not None])
    if model.can_generate():
        found["tokens"] = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    return found


def run(folder, inputs, auto="AutoModelForCausalLM", **arguments):
    model = getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True, **arguments)
    if "device_map" not in arguments:
        model.save_pretrained(f"{folder}-again")
    return observe(model, inputs) | {
        "dtypes": {each.dtype for name, each in model.named_parameters() if "_hc." in name}
    }


@torch.no_grad()
def loss(folder, inputs, auto):
    return getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True)(**inputs).loss


def resized(folder, size):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model.resize_token_embeddings(size)
    model.save_pretrained(f"{folder}-resized")
    return model(torch.tensor([[5, size - 1]])).logits.detach()


@torch.no_grad()
def edited(folder, ids):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = pickle.loads(pickle.dumps(load(folder, trust_remote_code=True)))
    found = {
        "pickled": model(ids).logits,
        "shorter": load(folder, trust_remote_code=True, num_hidden_layers=2)(ids).logits,
    }
    del model.model.layers[0]
    model.config.num_hidden_layers = 2
    model.save_pretrained(f"{folder}-pruned")
    return found | {"pruned": model(ids, use_cache=False).logits}


def pipeline(folder):
    generate = transformers.pipeline("text-generation", folder, trust_remote_code=True)
    return generate("Harbour log.", max_new_tokens=4, do_sample=False)


if __name__ == "__main__":
    results = {}
    for name, (job, arguments) in torch.load(Path(sys.argv[1], "jobs.pt"), weights_only=False).items():
        try:
            results[name] = globals()[job](**arguments)
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
    torch.save(results, Path(sys.argv[1], "results.pt"))
