"""A layer's own forward runs, however it writes its residual additions. One that loses its residual is refused."""

import copy
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import hf_mhc
from tests.support import models
from tests.support.models import IDS, assert_near, assert_same, gradients, logits


def added_in_place(residual, update):
    residual += update
    return residual


def added_by_a_statement(residual, update):
    residual.add_(update)
    return residual


def added_to_the_update(residual, update):
    update = update.clone()
    update.add_(residual)
    return update


SPELLINGS = {
    "update first": lambda residual, update: update + residual,
    "+=": added_in_place,
    "add_": added_by_a_statement,
    "add_ on the update": added_to_the_update,
    "alpha": lambda residual, update: torch.add(residual, update / 4, alpha=4),
    "keywords": lambda residual, update: torch.add(other=update, input=residual),
    "addcmul": lambda residual, update: torch.addcmul(residual, update, torch.full((32,), 0.25), value=4),
    "a copy": lambda residual, update: residual.clone().contiguous() + update,
    "a cast": lambda residual, update: (residual.double() + update.double()).to(update.dtype),
    "a reshape": lambda residual, update: (residual.flatten(0, 1) + update.reshape(-1, 32)).view_as(update),
    "sum": lambda residual, update: sum([residual, update]),
    "a clamp that takes nothing": lambda residual, update: (residual + update).clamp(-1e4, 1e4),
}


class Spelled(LlamaDecoderLayer):
    """A Llama layer whose residual additions are spelled by the function `add`."""

    add = staticmethod(torch.add)

    def forward(self, hidden, **kwargs):
        hidden = self.add(hidden, self.self_attn(self.input_layernorm(hidden), **kwargs)[0])
        return self.add(hidden, self.mlp(self.post_attention_layernorm(hidden)))


def spelled(add, model=None):
    """Return a plain Llama whose layers add to their residual with `add`."""
    model = model or models.plain()
    for layer in model.model.layers:
        layer.__class__, layer.add = Spelled, add
    return model


def assert_like_the_usual_layer(add, **options):
    model, usual = models.move_connections(hf_mhc.retrofit(spelled(add), **options)), models.moved(**options)
    assert model.config.stacks is None
    assert_near(logits(model), logits(usual), 1e-5)
    assert_near(
        *(
            {name: each for name, each in gradients(m).items() if name.endswith((".phi", "proj.weight"))}
            for m in (model, usual)
        ),
        1e-3,
    )


@pytest.mark.parametrize("variant", ["sinkhorn", "grouped", "history with gains"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_the_addition(spelling, variant):
    assert_like_the_usual_layer(SPELLINGS[spelling], **models.VARIANTS[variant])


@given(st.lists(st.sampled_from(sorted(SPELLINGS)), min_size=2, max_size=2))
def test_any_two_spellings_in_one_layer(names):
    turns = iter(names * 100)
    model = models.move_connections(hf_mhc.retrofit(spelled(lambda *args: SPELLINGS[next(turns)](*args))))
    assert_near(logits(model), logits(models.moved()), 1e-5)


def test_a_clamp_that_takes_something_keeps_the_start_exact():
    plain = spelled(lambda residual, update: (residual + update).clamp(-0.5, 0.5))
    assert not torch.allclose(logits(plain), logits(models.plain()), atol=0.1)
    assert_near(logits(hf_mhc.retrofit(copy.deepcopy(plain))), logits(plain))


@pytest.mark.parametrize("variant", ["sinkhorn", "grouped"])
def test_a_residual_that_outgrows_fp16_within_a_layer_goes_on_in_fp32(variant):
    plain = models.plain(num_hidden_layers=1).half()
    plain.model.norm.float(), plain.lm_head.float()
    plain.model.layers[0].mlp.register_forward_hook(lambda module, args, update: 1e6 * update.float())
    assert_near(logits(hf_mhc.retrofit(copy.deepcopy(plain), **models.VARIANTS[variant])), logits(plain), 1e-3)


def overwritten(residual, update):
    residual.mul_(torch.full((32,), 0.5))
    return residual + update


MISTAKES = {
    "post-norm": (lambda residual, update: torch.rms_norm(residual + update, [32]), "loses its residual after 1 of 2"),
    "scaled": (lambda residual, update: 0.5 * residual + update, "loses its residual after 0 of 2"),
    "scaled by alpha": (lambda residual, update: torch.add(update, residual, alpha=2), "loses its residual"),
    "overwritten": (overwritten, "loses its residual after 0 of 2"),
    "detached": (lambda residual, update: residual.detach() + update, "loses its residual"),
    "an older one": (lambda residual, update: [residual + update, residual + update][1], "adds to an older residual"),
    "too many": (lambda residual, update: residual + update + update, "more often than the 2 times"),
    "too few": (lambda residual, update: residual, "made 0 additions to its residual, and has connections for 2"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_layer_that_changes_after_the_retrofit_is_refused_by_name(mistake):
    model, (add, message) = hf_mhc.retrofit(spelled(torch.add)), MISTAKES[mistake]
    model.model.layers[1].add = add
    with pytest.raises(ValueError, match=rf"layers\.1 \(Spelled\) .*{message}"):
        logits(model)


@pytest.mark.parametrize("mistake", ["post-norm", "scaled", "overwritten", "an older one"])
def test_such_a_layer_is_refused_at_the_retrofit_and_nothing_changes(mistake):
    plain = spelled(MISTAKES[mistake][0])
    with pytest.raises(ValueError, match=r"layers\.0 \(Spelled\)"):
        hf_mhc.retrofit(plain)
    assert not models.connections(plain) and not isinstance(plain.config, hf_mhc.MHCConfig)
    assert type(plain.model.layers[0]) is Spelled


def test_one_odd_layer_among_usual_ones_is_refused():
    plain = spelled(torch.add)
    plain.model.layers[1].add = MISTAKES["scaled"][0]
    with pytest.raises(ValueError, match=r"layers\.1 \(Spelled\)"):
        hf_mhc.retrofit(plain)


class FusedNorm(torch.autograd.Function):
    """An RMS norm that reads its input's memory directly, unseen by autograd, as Liger's and the Hub's kernels do."""

    @staticmethod
    def forward(ctx, hidden, weight):
        rows = hidden.contiguous().view(-1, hidden.shape[-1])
        assert rows.data_ptr() == hidden.data_ptr()
        ctx.save_for_backward(rows, weight)
        return torch.rms_norm(torch.from_numpy(rows.detach().numpy()), [32], weight, 1e-6).view(hidden.shape)

    @staticmethod
    def backward(ctx, grad):
        rows, weight = (each.detach().requires_grad_() for each in ctx.saved_tensors)
        with torch.enable_grad():
            normed = torch.rms_norm(rows, [32], weight, 1e-6)
        grad_rows, grad_weight = torch.autograd.grad(normed, (rows, weight), grad.reshape(rows.shape))
        return grad_rows.view(grad.shape), grad_weight


def with_fused_norms(model):
    for name, module in model.named_modules():
        if name.endswith("layernorm"):
            module.forward = types.MethodType(lambda norm, hidden: FusedNorm.apply(hidden, norm.weight), module)
    return model


@pytest.mark.parametrize("spelling", ["update first", "+="])
def test_a_norm_that_is_a_custom_autograd_function(spelling):
    model = models.move_connections(hf_mhc.retrofit(with_fused_norms(spelled(SPELLINGS[spelling]))))
    actual, expected = gradients(model), gradients(models.moved())
    names = [name for name in expected if "phi" in name or "norm.weight" in name]
    assert_near({name: actual[name] for name in names}, {name: expected[name] for name in names}, 1e-3)


def test_such_a_norm_after_a_statement_in_place_is_refused_where_it_would_get_a_wrong_gradient():
    model = hf_mhc.retrofit(with_fused_norms(spelled(added_by_a_statement)))
    with pytest.raises(ValueError, match="custom autograd function after add_"):
        gradients(model)


def halving_the_ffn(layer, hidden, **kwargs):
    hidden = hidden + layer.self_attn(layer.input_layernorm(hidden), **kwargs)[0]
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden)) / 2


def test_a_forward_that_is_set_on_the_instance_runs_or_is_refused():
    plain, expected = models.plain(), models.moved()
    plain.model.layers[1].forward = types.MethodType(halving_the_ffn, plain.model.layers[1])
    expected.model.layers[1].mlp.down_proj.weight.data /= 2
    model = models.move_connections(hf_mhc.retrofit(plain))
    assert_near(logits(model), logits(expected))
    model.model.layers[0].forward = types.MethodType(halving_the_ffn, model.model.layers[0])
    with pytest.raises(ValueError, match=r"forward method of layers\.0 .* was replaced"):
        logits(model)


def test_what_a_hook_keeps_of_a_norms_input_is_an_ordinary_value():
    model, kept = models.moved(), []
    norm = model.model.layers[1].post_attention_layernorm
    norm.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    norm.register_forward_hook(lambda _, args, output: kept.append(output))
    logits(model, IDS)
    hidden, normed = kept
    assert type(normed) is type(hidden + hidden) is torch.Tensor
    assert_same(norm(hidden), normed)


@pytest.mark.parametrize("place", ["input_layernorm", "self_attn", "mlp"])
def test_a_graph_break_within_a_layer_and_a_compiled_norm(place):
    model = models.moved()
    expected = gradients(model)
    for layer in model.model.layers:
        getattr(layer, place).register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    model.model.layers[0].post_attention_layernorm.compile(backend="aot_eager")
    compiled = torch.compile(model, backend="aot_eager")
    for runner in (model, compiled):
        model.zero_grad()
        runner(IDS, labels=IDS).loss.backward()
        names = [name for name in expected if name.endswith((".phi", ".weight"))]
        assert_near(
            {name: model.get_parameter(name).grad for name in names}, {name: expected[name] for name in names}, 1e-3
        )


def reshaped_by_its_sizes(residual, update):
    rows, length, width = residual.shape
    return (residual.view(rows * length, width) + update.view(rows * length, width)).view(rows, length, width)


def read_with_a_size(residual, update):
    length = residual.size(1)
    return residual + update * ((residual + length) / (length * residual.abs() + residual * length + length)).tanh()


@pytest.mark.parametrize("add", [reshaped_by_its_sizes, read_with_a_size])
def test_a_layer_compiles_as_one_graph_with_symbolic_sizes(add):
    model = models.move_connections(hf_mhc.retrofit(spelled(add)))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert_near(logits(compiled), logits(model))
