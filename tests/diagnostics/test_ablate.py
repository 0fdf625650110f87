"""`ablate`, against the formula by hand, the plain model, and models whose weights have been changed to match."""

import contextlib
import copy
import pickle

import pytest
import torch
import transformers
from peft import LoraConfig

import hf_mhc
from hf_mhc import MHCForCausalLM, ablate, retrofit
from tests.support import families, kernels, manual, models, modules, native
from tests.support.models import IDS, VARIANTS, assert_near, assert_same, logits

ABLATIONS = [{"mixing": False}, {"dynamic": False}, {"stream": 1}, {"connections": False}]


def by_hand(model, sublayers, chosen, mixing=True, dynamic=True, stream=None, connections=True):
    """Run a GPT of three layers on four streams, with the ablation in the layers that are `chosen`."""
    streams = torch.stack([model.embed(modules.IDS)] * 4, -2)
    for position, (connection, branch) in enumerate(sublayers):
        is_chosen = position // 2 in chosen
        # On streams of zeros, only the biases count.
        pre, post, h_res = modules.mappings_by_hand(connection, 0 * streams if is_chosen and not dynamic else streams)
        if is_chosen and not (mixing and connections):
            h_res = torch.eye(4)
        if is_chosen and not connections:
            pre, post = torch.full((4,), 0.25), torch.ones(4)
        if is_chosen and stream is not None:
            pre = pre * (torch.arange(4) != stream)
        streams = h_res @ streams + post[..., None] * branch((pre[..., None] * streams).sum(-2))[..., None, :]
    kept = [index for index in range(4) if index != stream or 2 not in chosen]
    return model.head(streams[..., kept, :].mean(-2))


def all_gradients(model, output):
    found = torch.autograd.grad(output, list(model.parameters()), modules.noise(*output.shape), materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


@torch.no_grad()
def with_values(model, ending, value, index=...):
    """Return a copy of the model, in which the parameters whose names have this ending are set to `value`."""
    changed = copy.deepcopy(model)
    for name, parameter in changed.named_parameters():
        if name.endswith(ending):
            parameter[index] = value
    return changed


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("chosen", [(0, 1, 2), (1,), (0, 2)], ids=str)
@pytest.mark.parametrize("ablation", [*ABLATIONS, {"mixing": False, "dynamic": False, "stream": 0}], ids=str)
def test_results_and_gradients_follow_the_formula(ablation, chosen, backend):
    model = modules.moved_gpt()
    expected = by_hand(model, modules.sublayers_of(model.transformer.h), chosen, **ablation)
    with kernels.backend(backend), ablate(model, **ablation, layers=chosen):
        actual = model(modules.IDS)
    assert_near(actual, expected)
    assert_near(all_gradients(model, actual), all_gradients(model, expected))


@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_building_blocks_follow_the_formula(ablation):
    model = modules.built_gpt()
    expected = by_hand(model, [(each.streams_hc, each.branch) for each in model.transformer.h], (1, 2), **ablation)
    with ablate(model, **ablation, layers=range(2, 6)):
        assert_near(model(modules.IDS), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [*VARIANTS.values(), {"expansion_rate": 1}, {"expansion_rate": 3, "stream_start": "blocks"}], ids=str
)
def test_without_connections_the_model_is_bit_identical_to_its_base(options, dtype):
    model = models.moved(**options).to(dtype)
    before = logits(model)
    with ablate(model, connections=False):
        assert_same(logits(model), logits(models.plain().to(dtype)))
    assert_same(logits(model), before)


@pytest.mark.parametrize("family", ["cohere", "gptj", "mamba"])
def test_other_layouts_give_their_base_too(family):
    model = models.move_connections(retrofit(families.plain(family), channel_gains=True))
    with ablate(model, connections=False):
        assert_near(logits(model), logits(families.plain(family)), 1e-6)


@pytest.mark.parametrize("kind", ["attention_residual", "once_a_layer", "streams_with_tables"])
def test_a_users_kind_can_be_turned_off_as_a_whole(kind, own_registries):
    manual.own_kinds()
    model = models.moved(connection=kind)
    before = logits(model)
    with ablate(model, connections=False):
        assert_same(logits(model), logits(models.plain()))
        assert hf_mhc.inspect(model, IDS).summary["post"] == 1
    for arguments in [] if kind == "streams_with_tables" else [{"mixing": False}, {"connections": False, "layers": 1}]:
        with pytest.raises(ValueError, match="does not know the parts"), ablate(model, **arguments):
            pass
    assert_same(logits(model), before)


@pytest.mark.parametrize("variant", ["permutations", "simplex", "unconstrained", "grouped", "learned", "warm"])
def test_other_variants_match_models_that_lack_the_part(variant):
    model = models.moved(**VARIANTS[variant])
    options = {"manifold": "identity"} | {k: v for k, v in VARIANTS[variant].items() if k in ("connection", "boundary")}
    unmixed = retrofit(models.plain(), **options)
    assert not unmixed.load_state_dict(model.state_dict(), strict=False).missing_keys
    static = with_values(model, ("alpha", "alpha_res"), 0)
    with ablate(model, mixing=False):
        assert_near(logits(model), logits(unmixed))
    with ablate(model, dynamic=False):
        assert_near(logits(model), logits(static))


def test_a_history_without_mixing_has_the_plain_skip():
    model = models.moved(connection="history")
    expected = logits(with_values(model, ("1.attn_hc.bias_res", "1.ffn_hc.bias_res"), 0))
    with ablate(model, mixing=False, layers="model.layers.1"):
        assert_near(logits(model), expected)


@pytest.mark.parametrize("options", [{}, {"connection": "grouped", "expansion_rate": 4}, {"boundary": "learned"}])
def test_what_is_written_to_unread_streams_never_arrives(options):
    model = models.moved(**options)
    louder = with_values(model, "_hc.bias", 3.0, [4, 6])  # These are the write gates of the streams 0 and 2.

    def run(model):
        with ablate(model, stream=0, dynamic=False), ablate(model, stream=2, mixing=False):
            return logits(model)

    assert_near(run(louder), run(model), 1e-6)
    assert not torch.allclose(logits(louder), logits(model), atol=1e-2)


def test_each_stack_of_an_encoder_decoder_can_be_chosen():
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    base = transformers.T5ForConditionalGeneration(config).eval()
    model = models.move_connections(retrofit(copy.deepcopy(base)))
    inputs = {"input_ids": modules.IDS, "decoder_input_ids": modules.IDS}
    expected = base(**inputs)
    with ablate(model, connections=False, layers="encoder"):
        half = model(**inputs)
        with ablate(model, connections=False, layers=[0, 1]):
            assert_same(model(**inputs).logits, expected.logits)
    assert_same(half.encoder_last_hidden_state, expected.encoder_last_hidden_state)
    assert not torch.allclose(half.logits, expected.logits, atol=1e-2)


@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_it_composes_with_generate_recording_and_inspect(ablation):
    model = models.moved()
    with hf_mhc.record_mappings(model) as found, ablate(model, **ablation):
        output = model.generate(
            IDS, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
    with ablate(model, **ablation):
        ids = output.sequences[:, :-1]
        assert_near(torch.stack(output.logits, 1), logits(model, ids)[:, -3:])
        figures = hf_mhc.inspect(model, ids).sublayers[-1]
    mappings = found["model.layers.2.ffn_hc"]
    assert_near(torch.tensor(figures["h_res"]), mappings.H_res.mean((0, 1)))
    assert_near(torch.tensor(figures["pre"]), mappings.pre.mean((0, 1)))
    assert (mappings.pre[..., 1] < 1e-30).all() == ("stream" in ablation)


@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_adapters_and_compiled_models_are_ablated(ablation):
    model = models.move_adapter(hf_mhc.get_peft_model(retrofit(models.plain(), boundary="learned"), LoraConfig()))
    merged = copy.deepcopy(model).merge_and_unload()
    with ablate(model, **ablation), ablate(merged, **ablation):
        assert_near(logits(model), logits(merged))

    gpt = modules.moved_gpt()
    compiled = torch.compile(gpt, backend="eager")
    before = compiled(modules.IDS)
    with ablate(compiled, **ablation):
        assert_near(compiled(modules.IDS), by_hand(gpt, modules.sublayers_of(gpt.transformer.h), range(3), **ablation))
    assert_same(compiled(modules.IDS), before)


def test_nested_blocks_and_exceptions_restore_everything():
    model = models.moved(boundary="learned", channel_gains=True)
    before = logits(model)
    attributes = [set(vars(module)) for module in model.modules()]
    with ablate(model, stream=1):
        outer = logits(model)
        with contextlib.suppress(KeyError), ablate(model, connections=False):
            assert_same(logits(model), logits(models.plain()))
            raise KeyError
        assert_same(logits(model), outer)
    assert_same(logits(model), before)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_same(logits(pickle.loads(pickle.dumps(model))), before)


def test_a_save_or_a_step_inside_the_block_loses_nothing(tmp_path):
    model = models.moved(boundary="tables", channel_gains=True)
    before, trained = logits(model), copy.deepcopy(models.connections(model))
    with ablate(model, connections=False):
        model.save_pretrained(tmp_path)
        for duplicate in (copy.deepcopy, pickle.dumps):
            with pytest.raises(ValueError, match="cannot be copied or pickled"):
                duplicate(model)
        model(IDS, labels=IDS).loss.backward()
        torch.optim.AdamW(model.parameters(), weight_decay=0.5).step()
    assert_same(models.connections(model), trained)
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path)), before)


def test_checkpointing_needs_its_backward_pass_inside_the_block():
    model, checkpointed = models.moved().train(), models.moved(checkpoint=True).train()
    with ablate(model, stream=1), ablate(checkpointed, stream=1):
        assert_near(models.gradients(checkpointed), models.gradients(model))
        loss = checkpointed(IDS, labels=IDS).loss
    with pytest.raises(RuntimeError, match="Call backward inside"):
        loss.backward()


@pytest.mark.parametrize("model_type", [name for name in ("deepseek_v4", "hy_v4", "qwen4") if name in native.TYPES])
def test_a_native_model(model_type):
    model = native.eager(model_type, hc_eps=0.0)
    before = logits(model)
    with pytest.raises(ValueError, match="so there is none"), ablate(model, connections=False):
        pass
    if model_type == "qwen4":
        louder = copy.deepcopy(model)
        # Only the gates of the last connection would see what the last attention writes to stream 1.
        louder.model.layers[-1].mlp_hyper_connection.block_inject_weight.weight.data[1] += 1
    else:
        louder = with_values(model, "_hc.base", 3.0, 5)  # This is the write gate of stream 1.
        static = logits(with_values(model, "_hc.scale", 0))
        with ablate(model, dynamic=False):
            assert_near(logits(model), static)
    ablation = {"stream": 1, "mixing": False, "dynamic": model_type == "qwen4"}
    with ablate(model, **ablation), ablate(louder, **ablation), hf_mhc.record_mappings(model) as found:
        assert_near(logits(louder), logits(model), 1e-6)
    assert all((each.pre[..., 1] < 1e-30).all() for each in found.values())
    assert not torch.allclose(logits(louder), before, atol=1e-3)
    assert_same(logits(model), before)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {}, "Nothing is turned off"),
        ({}, {"mixing": 0}, "True or False"),
        ({}, {"stream": True}, "index of one stream"),
        ({}, {"stream": 4}, "from 0 to 3"),
        ({}, {"stream": -1}, "from 0 to 3"),
        ({"connection": "history"}, {"stream": 0}, "needs several streams"),
        ({"expansion_rate": 1}, {"stream": 0}, "needs several streams"),
        ({"first_layer": 1}, {"mixing": False, "layers": [0, 1]}, r"No layer 0 .* \[1, 2\]"),
        ({}, {"mixing": False, "layers": "layers.1"}, "Did you mean 'model.layers.1'"),
        ({}, {"mixing": False, "layers": []}, "layers is empty"),
        ({}, {"mixing": False, "layers": 0.5}, "numbers or the names"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(options, arguments, message):
    model = models.moved(**options)
    before = logits(model)
    with pytest.raises(ValueError, match=message), ablate(model, **arguments):
        pass
    assert_same(logits(copy.deepcopy(model)), before)


def test_one_stream_must_stay_and_the_model_needs_connections():
    model = models.moved(expansion_rate=2)
    with pytest.raises(ValueError, match="all 2 streams"), ablate(model, stream=0), ablate(model, stream=1):
        pass
    with pytest.raises(ValueError, match="no mHC"), ablate(models.plain(), mixing=False):
        pass
