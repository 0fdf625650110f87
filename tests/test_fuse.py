"""A fused model computes what the eager one does, on our kernels."""

import copy
import json
import pickle

import peft
import pytest
import torch

import hf_mhc
from tests.support import models, native
from tests.support.kernel_checks import Calls
from tests.support.models import IDS, assert_near, assert_same, gradients, logits

every_type = pytest.mark.parametrize("model_type", native.TYPES)
each_formula = pytest.mark.parametrize(
    "model_type", [t for t in ("deepseek_v4", "hy_v4", "qwen4") if t in native.TYPES]
)
MASK = (torch.arange(12) >= torch.tensor([[0], [3]])).long()


def pair(model_type):
    eager = native.eager(model_type)
    return eager, hf_mhc.fuse(copy.deepcopy(eager))


def generated(model):
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(IDS, attention_mask=MASK, do_sample=False, **settings).logits)


def assert_same_gradients(actual, expected):
    """One that is zero but for rounding, as where nothing reads a stream, is held to the size of the others."""
    floor = 1e-4 * max(each.abs().max() for each in expected.values())
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).abs().max() <= 1e-3 * max(value.abs().max(), floor), name


@every_type
def test_results_gradients_and_files_are_the_eager_models(model_type, tmp_path):
    eager, fused = pair(model_type)
    assert type(fused) is type(eager) and fused.config == eager.config and repr(fused) == repr(eager)
    with Calls() as calls:
        assert_near(logits(fused), logits(eager))
    assert len(calls.seen) >= 3 * 4
    with Calls() as calls:
        logits(native.eager(model_type))
    assert not calls.seen
    assert_near(generated(fused), generated(eager))
    assert_near(*(torch.stack(m(IDS, output_hidden_states=True).hidden_states[1:-1]) for m in (fused, eager)))
    expected = gradients(eager.train())
    assert_same_gradients(gradients(fused.train()), expected)
    fused.gradient_checkpointing_enable()
    assert_same_gradients(gradients(fused), expected)

    for name, model in (("eager", eager), ("fused", fused)):
        model.save_pretrained(tmp_path / name)
    assert {p.name: p.read_bytes() for p in (tmp_path / "fused").iterdir()} == {
        p.name: p.read_bytes() for p in (tmp_path / "eager").iterdir()
    }


@each_formula
def test_in_bf16_it_is_no_further_from_fp32(model_type, tmp_path):
    if model_type == "deepseek_v4":
        pytest.importorskip("transformers", "5.27")  # In 5.17, the eager model fails in bf16.
    exact = native.eager(model_type)
    exact.save_pretrained(tmp_path)
    eager = native.auto_class(model_type).from_pretrained(tmp_path, dtype=torch.bfloat16)
    ids = torch.randint(2, models.VOCABULARY, (16, 12))
    # The median, since a token that goes to another expert is far off in either.
    errors = [(logits(m, ids) - logits(exact, ids)).abs().median() for m in (hf_mhc.fuse(copy.deepcopy(eager)), eager)]
    assert errors[0] <= errors[1]


@each_formula
@pytest.mark.parametrize("fused_first", [True, False])
def test_lora_trains_and_saves_as_it_does_eagerly(model_type, fused_first, tmp_path):
    eager, is_gated = native.eager(model_type), model_type == "qwen4"
    lora = peft.LoraConfig(
        target_modules=["up_proj", "input_mix_weight_down", "input_mix_weight_up"],
        modules_to_save=["hc_norm" if is_gated else "ffn_hc"],
    )

    def adapted(model):
        torch.manual_seed(0)
        return models.move_adapter(peft.get_peft_model(model, copy.deepcopy(lora))).train()

    twin = copy.deepcopy(eager)
    fused = adapted(hf_mhc.fuse(twin)) if fused_first else hf_mhc.fuse(adapted(twin))
    assert_same_gradients(gradients(fused), gradients(adapted(copy.deepcopy(eager))))
    assert len(hf_mhc.inspect(fused, IDS).sublayers) == 8
    fused.save_pretrained(tmp_path)
    assert_near(logits(peft.PeftModel.from_pretrained(eager, tmp_path)), logits(fused.eval()))


@each_formula
def test_it_compiles_pickles_and_is_offloaded(model_type, tmp_path):
    eager, fused = pair(model_type)
    assert_same(logits(pickle.loads(pickle.dumps(hf_mhc.fuse(fused)))), logits(fused))
    eager.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(dict(eager.named_children()), "cpu") | {"model": "disk"}
    loaded = type(eager).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded")
    assert hf_mhc.inspect(loaded, IDS).summary == pytest.approx(hf_mhc.inspect(fused, IDS).summary, abs=1e-4)
    assert_near(logits(hf_mhc.fuse(loaded)), logits(eager))

    layer = fused.model.layers[-1]
    for name in ("self_attn", "mlp"):  # The connections alone must be one graph.
        setattr(layer, name, Passing(3 if name == "self_attn" else 0))
    state = torch.randn(2, 5, *((128,) if model_type == "qwen4" else (4, 32)), requires_grad=True)

    def results(function):
        output = function(state, position_embeddings=None)
        output = output[0] if isinstance(output, tuple) else output
        return torch.stack([output, *torch.autograd.grad(output.square().sum(), state)])

    assert_near(results(torch.compile(layer, fullgraph=True, backend="aot_eager")), results(layer))


class Passing(torch.nn.Module):
    def __init__(self, results):
        super().__init__()
        self.results = results

    def forward(self, hidden_states, **_):
        return (hidden_states,) * self.results or hidden_states


@every_type
def test_inspect_takes_an_eager_model_and_leaves_it_so(model_type):
    eager, fused = pair(model_type)
    classes, report = [type(module) for module in eager.modules()], hf_mhc.inspect(eager, IDS, MASK)
    assert [type(module) for module in eager.modules()] == classes
    assert report.to_dict() == hf_mhc.inspect(fused, IDS, MASK).to_dict()
    first = eager.get_decoder().layers[0]
    connection, seen = getattr(first, "attn_hc", None) or first.attn_hyper_connection, []
    connection.register_forward_hook(lambda _, __, output: seen.append(output[2 if "qwen" in model_type else 0]))
    with torch.no_grad():
        eager(IDS, attention_mask=MASK)
    assert_near(torch.tensor(report.sublayers[0]["post"]), seen[0][MASK == 1].mean(0))
    assert report.tokens == 21 and len(report.sublayers) == 8


@pytest.mark.parametrize("model_type", [name for name in ("glm5_next", "qwen4") if name in native.TYPES])
def test_the_commands_take_such_a_model(model_type, cli, tmp_path):
    folder = models.save(native.eager(model_type), tmp_path / "model")
    assert "cosine" in cli("inspect", folder, "--prompt", "A ferry.", "--html", tmp_path / "report.html")
    sizes = ("--tokens", 64, "--memory-tokens", 64, "--rounds", 2)
    rows = json.loads(cli("bench", folder / "config.json", *sizes, "--json"))
    fused = {row["measure"]: row for row in rows if row["contender"] == "fused"}
    assert {"training step", "decoding 16 tokens", "training memory"} < fused.keys()
    assert fused["two connections, kept"]["ratio"] < 0.6
    assert fused["two connections, forward"]["value"] == (24 if model_type == "qwen4" else 3)


def test_what_cannot_be_fused_is_refused_by_name_and_left_as_it_is():
    with pytest.raises(ValueError, match="'llama' has no hyper-connections"):
        hf_mhc.fuse(models.plain())
    with pytest.raises(ValueError, match="fused kernels already"):
        hf_mhc.fuse(models.moved())
    with pytest.raises(ValueError, match="takes a loaded model"):
        hf_mhc.fuse("deepseek")
    model = native.eager("deepseek_v4")
    connection = model.model.layers[-1].ffn_hc

    class Changed(type(connection)):
        def forward(self, streams):
            return super().forward(2 * streams)

    connection.__class__ = Changed
    with pytest.raises(ValueError, match="cannot fuse Changed"):
        hf_mhc.fuse(model)
    with Calls() as calls:
        logits(model)
    assert not calls.seen
