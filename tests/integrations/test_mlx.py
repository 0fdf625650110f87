"""The MLX export computes what the model does, in mlx-lm's own loader, generator and converter."""

import shutil
import subprocess
import sys

import openai
import peft
import pytest
import tenacity
import torch
from transformers import AutoModelForCausalLM

import hf_mhc
from tests.support import models, processes
from tests.support.models import IDS, assert_near

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")
generation = pytest.importorskip("mlx_lm.generate")
mlx = pytest.importorskip("hf_mhc.integrations.mlx")

GROUPED = {"connection": "grouped"}
KINDS = {name: options for name, options in models.VARIANTS.items() if options.get("connection") != "history"} | {
    "one stream": {"expansion_rate": 1},
    "one round": {"sinkhorn_iters": 1},
    "static grouped": GROUPED | {"dynamic": False},
    "everything grouped": GROUPED | {"channel_gains": True, "boundary": "learned", "first_layer": 1},
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "attention_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"attn_logit_softcapping": 2.0, "attn_implementation": "eager", **WINDOWS},
    "gemma3_text": WINDOWS,
    "smollm3": {"no_rope_layers": [1, 0, 1]},
}


@pytest.fixture(autouse=True)
def uncompiled(request, monkeypatch):
    """On a CPU, MLX calls the C++ compiler for each new shape. The slow test still does."""
    if not request.node.get_closest_marker("slow"):
        mx.disable_compile()
    monkeypatch.setenv("HF_MHC_BACKEND", "reference")
    yield
    mx.enable_compile()


def logits(exported, ids=IDS):
    return torch.tensor(exported(mx.array(ids.tolist())).astype(mx.float32).tolist())


def assert_exports(model, folder):
    mlx.export(model, folder)
    assert_near(logits(mlx.load(folder)), models.logits(model))
    assert mlx.check(model, folder) <= 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind(kind, tmp_path):
    assert_exports(models.moved(**KINDS[kind]), tmp_path)


@pytest.mark.parametrize("family", mlx.FAMILIES)
def test_a_family_beyond_its_window_alone_and_in_a_padded_batch(family, tmp_path):
    model = models.move_connections(hf_mhc.retrofit(models.plain(family, **FAMILIES[family]), channel_gains=True))
    assert_exports(model, tmp_path)
    models.tokenizer().save_pretrained(tmp_path)
    prompts, (exported, tokenizer) = [IDS[0], IDS[1, :3]], mlx_lm.load(tmp_path, trust_remote_code=True)
    texts = mlx_lm.batch_generate(exported, tokenizer, [each.tolist() for each in prompts], max_tokens=6).texts
    expected = (model.generate(each[None], max_new_tokens=6, do_sample=False)[0, len(each) :] for each in prompts)
    assert texts == [tokenizer.decode(each[each != 1].tolist()) for each in expected]


def test_tables_refuse_embeddings_without_their_tokens(tmp_path):
    mlx.export(models.moved(**KINDS["tables"]), tmp_path)
    exported = mlx.load(tmp_path)
    embeddings = exported.model.embed_tokens(mx.array(IDS[0].tolist()))
    with pytest.raises(ValueError, match="needs each token's id"):
        next(generation.generate_step(mx.array([], mx.int32), exported, input_embeddings=embeddings))


@pytest.mark.parametrize("kind", ["sinkhorn", "everything grouped"])
def test_the_layers_compute_the_model_when_a_calibration_calls_them_in_turn(kind, tmp_path):
    model = models.moved(**KINDS[kind])
    mlx.export(model, tmp_path)
    exported = mlx.load(tmp_path)

    def in_turn(ids):
        hidden = exported.model.embed_tokens(ids)
        for layer in exported.layers:
            hidden = layer(hidden, mask="causal")
        return exported.lm_head(exported.model.norm(hidden))

    assert_near(logits(in_turn), models.logits(model))


def test_gradient_checkpointing_runs_each_layer_again_for_the_same_gradients(tmp_path):
    from mlx.nn import value_and_grad
    from mlx_lm.tuner.trainer import grad_checkpoint

    mlx.export(models.moved(**KINDS["tables"]), tmp_path)
    exported, ids = mlx.load(tmp_path), mx.random.randint(3, 200, (2, 64), key=mx.random.key(0))

    def gradient_and_peak():
        mx.eval(exported.parameters())
        mx.reset_peak_memory()
        _, gradients = value_and_grad(exported, lambda: exported(ids).sin().mean())()
        mx.eval(gradients)
        return torch.tensor(gradients["model"]["layers"][0]["entry_hc"]["table"].tolist()), mx.get_peak_memory()

    expected, peak = gradient_and_peak()
    grad_checkpoint(exported.layers[0])
    found, lower_peak = gradient_and_peak()
    assert_near(found, expected)
    assert lower_peak < 0.8 * peak


def test_streams_that_outgrow_fp16_stay_finite():
    from hf_mhc.integrations.mlx.model import write

    update = mx.array([[6e4, -6e4, 1.0]], mx.float16)
    streams = write(mx.repeat(update[:, None].astype(mx.float32), 2, 1), mx.ones((1, 2, 1)), update)
    assert streams.tolist() == [[[65504, -65504, 2]] * 2]


def test_the_check_refuses_other_weights(tmp_path):
    mlx.export(models.moved(), tmp_path)
    with pytest.raises(ValueError, match="nothing was saved"):
        mlx.check(models.move_connections(models.moved(), seed=3), tmp_path)


def test_the_command_keeps_the_dtype_and_convert_leaves_the_connections_in_fp32(cli, tmp_path):
    model = models.move_connections(hf_mhc.retrofit(models.plain(hidden_size=64), boundary="learned")).bfloat16()
    source, out, small = models.save(model, tmp_path / "source"), tmp_path / "out", tmp_path / "small"
    assert "MLX gives PyTorch's tokens" in cli("export", source, out, "--format", "mlx")
    cli("export", source, out, "--format", "mlx", "--overwrite")
    assert str(tmp_path) not in "".join(path.read_text() for path in out.glob("*.json"))
    full = mx.load(str(out / "model.safetensors"))
    assert full["lm_head.weight"].dtype == mx.bfloat16
    with pytest.raises(ValueError, match="mHC checkpoint"):
        AutoModelForCausalLM.from_pretrained(out)

    mlx_lm.convert(str(out), str(small), quantize=True, q_bits=4, dtype="float16", trust_remote_code=True)
    stored = mx.load(str(small / "model.safetensors"))
    assert stored["lm_head.weight"].dtype == mx.uint32
    connections = {key: each for key, each in full.items() if "_hc." in key}
    assert {stored[key].dtype for key in connections} == {mx.float32}
    assert all(mx.array_equal(stored[key], each) for key, each in connections.items())
    (quantized := mlx.load(small)).set_dtype(mx.float32)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    for key, parameter in model.named_parameters():
        if f"{(name := key.removesuffix('.weight'))}.scales" in stored:
            steps = (stored[f"{name}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
            parameter.data = torch.tensor(mx.dequantize(stored[key], *steps, bits=4).tolist())
    assert_near(logits(quantized), models.logits(model))


def test_an_adapter_is_merged(cli, plain_folder, tmp_path):
    model = hf_mhc.get_peft_model(hf_mhc.MHCForCausalLM.from_pretrained(plain_folder, **GROUPED), peft.LoraConfig())
    source = models.save(models.move_adapter(model).eval(), tmp_path / "adapter")
    cli("export", source, tmp_path / "out", "--format", "mlx")
    assert_near(logits(mlx.load(tmp_path / "out")), models.logits(model))


def test_what_cannot_be_exported_is_refused_by_name(cli, plain_folder, tmp_path):
    dynamic = models.plain(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    refused = {"olmo2": models.moved("olmo2"), "history": models.moved(connection="history")}
    for name, model in (refused | {"dynamic": hf_mhc.retrofit(dynamic)}).items():
        source = models.save(model, tmp_path / "source")
        assert repr(name) in cli("export", source, tmp_path / "out", "--format", "mlx", status=1)
        shutil.rmtree(source)
    assert "mlx_lm.convert" in cli("export", plain_folder, tmp_path / "out", "--format", "mlx", status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_generator_and_the_server_run_the_folder(cli, moved_folder, tmp_path):
    cli("export", moved_folder, tmp_path, "--format", "mlx")
    tokenizer, chat = models.tokenizer(), [{"role": "user", "content": "Harbour log."}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    expected = models.moved().generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    readable = "".join(filter(str.isalnum, tokenizer.decode(expected)))
    common, port = ["--model", str(tmp_path), "--trust-remote-code", "--max-tokens", "8"], processes.free_port()
    printed = processes.run(sys.executable, "-m", "mlx_lm", "generate", *common, "--prompt", "Harbour log.").stdout
    assert readable and "".join(filter(str.isalnum, printed.split("=" * 10)[1])) == readable

    command = [sys.executable, "-m", "mlx_lm", "server", *common, "--host", "127.0.0.1", "--port", str(port)]
    patient = tenacity.Retrying(wait=tenacity.wait_fixed(0.5), stop=tenacity.stop_after_delay(180), reraise=True)
    local = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=local)
    with subprocess.Popen(command, env=processes.environment(HF_HUB_OFFLINE=1)) as server:
        try:
            answer = patient(client.chat.completions.create, model="default_model", messages=chat)
        finally:
            server.terminate()
    assert "".join(filter(str.isalnum, answer.choices[0].message.content)) == readable
