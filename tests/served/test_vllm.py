"""Checkpoints in vLLM give Transformers' tokens. `make test-vllm` runs this, on a GPU if there is one."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoProcessor

import hf_mhc
from tests.served import engine
from tests.support import families, manual, models, processes

PROMPTS = [
    torch.randint(2, 250, (size,), generator=torch.Generator().manual_seed(size)).tolist() for size in (3, 11, 40)
]
ENVIRONMENT = os.environ | engine.ENVIRONMENT | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
# vLLM's attention takes no smaller head.
SIZES = {"hidden_size": 64, "head_dim": 32, "max_position_embeddings": 128}


def serve(folder, rounds=(PROMPTS,), own_process=False, **settings):
    command = [
        sys.executable,
        "-m",
        "tests.served.engine",
        json.dumps({"model": str(folder), "rounds": rounds} | settings),
    ]
    environment = ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(own_process))}
    done = subprocess.run(command, cwd=processes.ROOT, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(done.stdout[-6000:] + done.stderr[-6000:])
    return json.loads(re.search("^FOUND (.*)", done.stdout, re.MULTILINE)[1])


@torch.no_grad()
def assert_transformers_own(model, answers, prompts=PROMPTS):
    for prompt, answer in zip(prompts, answers, strict=True):
        scores = models.logits(model, torch.tensor([prompt + answer["tokens"]]))[0, len(prompt) - 1 : -1].log_softmax(
            -1
        )
        assert answer["tokens"] == scores.argmax(-1).tolist()
        assert answer["logprobs"] == pytest.approx(scores.amax(-1).tolist(), abs=1e-4)


def moved(family="llama", **options):
    return models.move_connections(hf_mhc.retrofit(models.plain(family, **SIZES), **options))


def test_a_real_model_in_chunks_and_from_the_prefix_cache(tmp_path):
    model = models.move_connections(hf_mhc.MHCForCausalLM.from_pretrained(models.SMOLLM2, dtype="float32"))
    model.save_pretrained(tmp_path)
    long = PROMPTS[2] * 2
    small = {"max_num_batched_tokens": 16, "block_size": 32, "skip_tokenizer_init": True}
    found = serve(tmp_path, [[*PROMPTS, long], [long + PROMPTS[0]]], own_process=True, **small)
    assert_transformers_own(model, found["answers"], [*PROMPTS, long, long + PROMPTS[0]])
    assert found["answers"][-1]["cached"] > 0
    assert found["class"] == "TransformersForCausalLM"
    assert found["backends"] == ["triton" if engine.HAS_GPU else "cpu"]


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_every_kind(variant, tmp_path):
    model = moved(**models.VARIANTS[variant])
    assert_transformers_own(model, serve(models.save(model, tmp_path), model_impl="transformers")["answers"])


@pytest.mark.parametrize("variant", ["sinkhorn", "tables"])
def test_compiled(variant, tmp_path):
    model = moved(**models.VARIANTS[variant])
    assert_transformers_own(model, serve(models.save(model, tmp_path), enforce_eager=False)["answers"])


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_tensor_parallelism(tmp_path):
    model = moved()
    assert_transformers_own(model, serve(models.save(model, tmp_path), tensor_parallel_size=2)["answers"])


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
@pytest.mark.parametrize(("variant", "is_eager"), [("sinkhorn", True), ("grouped", True), ("tables", False)])
def test_pipeline_parallelism(variant, is_eager, tmp_path):
    model = moved(**models.VARIANTS[variant])
    found = serve(models.save(model, tmp_path), pipeline_parallel_size=2, enforce_eager=is_eager)
    assert_transformers_own(model, found["answers"])


@torch.no_grad()
def test_a_draft_model_gets_transformers_hidden_states(tmp_path):
    model, prompt = moved(), PROMPTS[1]
    found = serve(models.save(model, tmp_path), [[prompt]], draft_layers=[0, 1, 2], enforce_eager=True)
    expected = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[:3]
    for state, wanted in zip(found["draft_inputs"][0], expected, strict=True):
        torch.testing.assert_close(torch.tensor(state), wanted[0], rtol=0, atol=1e-4)


def test_a_mixture_gets_the_fused_experts(tmp_path):
    model = models.move_connections(hf_mhc.retrofit(families.plain("qwen3_moe", moe_intermediate_size=32, **SIZES)))
    found = serve(models.save(model, tmp_path))
    assert found["class"] == "TransformersMoEForCausalLM" and any("MoE" in name for name in found["modules"])
    assert_transformers_own(model, found["answers"])


def test_an_adapter_is_served_whole_or_refused(tmp_path):
    folder, lora = models.save(moved(), tmp_path / "base"), {"target_modules": ["q_proj", "up_proj"]}
    adapted = {}
    for name in ("matrices", "connections", "changed"):
        base = hf_mhc.MHCForCausalLM.from_pretrained(folder)
        wrap = hf_mhc.get_peft_model if name == "connections" else peft.get_peft_model
        adapted[name] = models.move_adapter(wrap(base, peft.LoraConfig(**lora)))
        if name == "changed":
            models.move_connections(base, seed=5)
        adapted[name].save_pretrained(tmp_path / name)
    found = serve(folder, adapters=[str(tmp_path / name) for name in adapted], enable_lora=True)
    assert_transformers_own(adapted["matrices"], found["adapters"][0])
    assert all("holds mHC connections" in each for each in found["adapters"][1:])


def test_a_plain_model_imports_none_of_our_models(tmp_path):
    model = models.plain(**SIZES)
    found = serve(models.save(model, tmp_path), model_impl="transformers")
    assert_transformers_own(model, found["answers"])
    assert "hf_mhc.integrations.vllm" in found["imported"]
    assert not [
        name for name in found["imported"] if re.match(r"peft|datasets|trl|hf_mhc\.(kernels|models|core)", name)
    ]


@torch.no_grad()
def test_fp8_weights_leave_the_connections_in_fp32(tmp_path):
    model = moved()
    models.save(model, tmp_path)
    stored = {name: value.clone() for name, value in model.state_dict().items()}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            scale = module.weight.abs().amax(1, keepdim=True) / 448
            stored |= {f"{name}.weight": (module.weight / scale).to(torch.float8_e4m3fn), f"{name}.weight_scale": scale}
            module.weight.copy_(stored[f"{name}.weight"].float() * scale)
    save_file(stored, tmp_path / "model.safetensors")
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    model.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    model.config.save_pretrained(tmp_path)
    found = serve(tmp_path, dtype="bfloat16")
    assert found["dtypes"] == ["torch.float32"]
    # In bf16 a near tie may fall the other way, so each token is scored as it came.
    for prompt, answer in zip(PROMPTS, found["answers"], strict=True):
        scores = models.logits(model, torch.tensor([prompt + answer["tokens"]]))[0, len(prompt) - 1 : -1].log_softmax(
            -1
        )
        assert answer["logprobs"] == pytest.approx(scores[range(len(scores)), answer["tokens"]].tolist(), abs=0.1)


def test_a_vision_language_model_answers_about_an_image(tmp_path):
    model = hf_mhc.MHCForImageTextToText.from_pretrained(models.SMOLVLM, dtype="float32")
    models.move_connections(model).save_pretrained(tmp_path)
    processor = AutoProcessor.from_pretrained(models.SMOLVLM, do_image_splitting=False)
    processor.save_pretrained(tmp_path)
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).convert("RGB").save(tmp_path / "image.png")
    text = "User:<image>What is this?\nAssistant:"
    found = serve(
        tmp_path, [[{"prompt": text, "image": str(tmp_path / "image.png")}]], limit_mm_per_prompt={"image": 1}
    )
    inputs = processor(text=text, images=[Image.open(tmp_path / "image.png")], return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=engine.NEW_TOKENS, eos_token_id=None, do_sample=False)
    assert found["class"] == "TransformersMultiModalForCausalLM"
    assert found["answers"][0]["tokens"] == expected[0, -engine.NEW_TOKENS :].tolist()


def test_the_manuals_server_streams_transformers_text(tmp_path):
    model, tokenizer = moved(), models.tokenizer()
    [command] = [line for line in manual.commands("docs/deploying.md") if line[:2] == ["vllm", "serve"]]
    models.save(model, tmp_path / command[2])
    port = processes.free_port()
    (tmp_path / "settings.yaml").write_text(json.dumps(engine.SETTINGS | {"host": "127.0.0.1", "port": port}))
    server = subprocess.Popen(
        [Path(sys.executable).with_name("vllm"), *command[1:], "--config", "settings.yaml"],
        cwd=tmp_path,
        env=processes.environment(**engine.ENVIRONMENT),
    )
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        while server.poll() is None and not answers_on(port):
            time.sleep(1)
        turns = [{"role": "user", "content": "When is the ferry?"}]
        stream = client.chat.completions.create(
            model=command[2], messages=turns, max_tokens=12, temperature=0, stream=True
        )
        pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
    finally:
        server.terminate()
        server.wait()
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    assert len(pieces) > 2
    # vLLM holds back a last character that is incomplete.
    assert "".join(pieces) == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")


def answers_on(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
