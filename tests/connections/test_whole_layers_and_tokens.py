"""The manual's kind that works once for a layer, and its variant of the streams with an embedding table for each."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

import hf_mhc
from hf_mhc import MHCForCausalLM, retrofit
from hf_mhc.core.mhc_connection import connection_modules
from tests.support import families, manual, models, training, wrappers
from tests.support.kernel_checks import Calls
from tests.support.models import IDS, assert_near, assert_same, logits

ONCE, TABLES = "once_a_layer", "streams_with_tables"
# With the names of each layer's sublayers. Mamba and BLOOM pass no unknown argument to their layers.
FORMS = {
    "llama": ["attn", "ffn"],
    "bloom": ["attn", "ffn"],
    "cohere": ["attn"],
    "mamba": ["attn"],
    "gemma4_text": ["attn", "ffn", "embedding"],
    "longcat_flash": ["attn", "ffn", "attn2", "ffn2"],
}


@pytest.fixture(autouse=True)
def page(own_registries):
    return manual.own_kinds()


def sites(model):
    return [module.site for _, module in connection_modules(model) if isinstance(module, hf_mhc.Connection)]


@pytest.mark.parametrize("family", FORMS)
def test_a_connection_knows_its_place(family):
    model, names = retrofit(families.plain(family), first_layer=1), FORMS[family]
    layers = range(1, 1 + len(models.layers_with_connections(model)))
    expected = [(layer, name, index, len(names)) for layer in layers for index, name in enumerate(names)]
    assert [(s.layer, s.sublayer, s.position_in_layer, s.total_in_layer) for s in sites(model)] == expected


def test_after_pruning_it_knows_the_place_that_it_will_be_loaded_in(tmp_path):
    model = models.moved(connection=ONCE)
    del model.model.layers[1]
    model.config.num_hidden_layers = 2
    model.save_pretrained(tmp_path)
    assert sites(model) == sites(MHCForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("kind", [ONCE, TABLES])
def test_it_passes_the_check(kind):
    hf_mhc.check_connection(kind)


@pytest.mark.parametrize("family", FORMS)
def test_once_a_layer_equals_a_write_after_each_sublayer(family, page):
    class Stepwise(page.OnceALayer):
        def read(self, state):
            if self.site.position_in_layer == 0:
                normed = torch.nn.functional.rms_norm(state.flatten(-2), [self.phi.shape[1]], eps=self.site.eps)
                state = state, (normed @ self.phi.T).unflatten(-1, self.bias.shape) + self.bias
            streams, gates = state
            pre, post = gates[..., self.site.position_in_layer, :, None].unbind(-3)
            return (pre.softmax(-2) * streams).sum(-2), (streams, gates, 2 * post.sigmoid())

        write = staticmethod(lambda pending, update: (pending[0] + pending[2] * update.unsqueeze(-2), pending[1]))
        settle = staticmethod(lambda state: state[0])

    hf_mhc.register_connection("stepwise", Stepwise)
    plain = families.plain(family)
    once, stepwise = (retrofit(copy.deepcopy(plain), connection=kind) for kind in (ONCE, "stepwise"))
    assert_near(logits(once), logits(plain))
    assert len(models.connections(once)) == 2 * len(models.layers_with_connections(once))
    assert_near(*(logits(models.move_connections(model)) for model in (once, stepwise)))
    gradients = (torch.cat([*map(torch.flatten, models.gradients(model).values())]) for model in (once, stepwise))
    assert_near(*gradients)


def entry_of(model):
    return models.layers_with_connections(model)[0].entry_hc


@pytest.mark.parametrize("family", ["llama", "bloom", "mamba"])
def test_each_stream_gets_its_tokens_own_row_and_the_kernels_run(family):
    model = models.move_connections(retrofit(families.plain(family), connection=TABLES, first_layer=1))
    entry, seen = entry_of(model), []
    entry.register_forward_hook(lambda _, args, output: seen.append(output[0] - args[0].unsqueeze(-2)))
    with Calls() as calls:
        logits(model)
    assert_near(seen[0].flatten(-2), entry.table[IDS])
    assert len(calls.results_of("read")) == len(sites(model))
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (model.generate(IDS, use_cache=on, **settings).logits[-1] for on in (True, False))
    assert_near(cached, uncached)


@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl"])
def test_a_vision_language_model_passes_the_ids_down(model_type):
    plain = wrappers.plain(model_type)
    inputs, model, seen = wrappers.inputs(plain), retrofit(copy.deepcopy(plain), connection=TABLES), []
    entry_of(model).register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    assert_near(model(**inputs).logits, plain(**inputs).logits)
    generated = model.generate(**inputs, max_new_tokens=2, min_new_tokens=2)
    assert_same(seen, [inputs["input_ids"], inputs["input_ids"], generated[:, -2:-1]])
    with pytest.raises(ValueError, match="only embeddings"):
        model(inputs_embeds=model.get_input_embeddings()(IDS))


def test_without_ids_it_says_so_and_uses_none_from_before():
    model = models.moved(connection=TABLES)
    logits(model)
    with pytest.raises(ValueError, match=rf"'{TABLES}' needs each token's id.*Pass input_ids"):
        model(inputs_embeds=model.get_input_embeddings()(IDS))
    with pytest.raises(ValueError, match="prompt tuning"):
        peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))(IDS)


def _wrapped(model):
    model.model.layers[0] = offload_wrapper(checkpoint_wrapper(model.model.layers[0]))


@pytest.mark.parametrize(
    "checkpoint", [lambda model: model.gradient_checkpointing_enable(), _wrapped], ids=["Transformers", "PyTorch"]
)
def test_a_layer_that_runs_again_gets_the_ids_of_its_own_pass(checkpoint):
    def gradient(model):
        sum(model(ids, labels=ids, use_cache=False).loss for ids in (IDS, IDS.flip(1) // 2)).backward()
        return entry_of(model).table.grad

    model = models.moved(connection=TABLES).train()
    checkpoint(model)
    assert_same(gradient(model), gradient(models.moved(connection=TABLES).train()))


def test_threads_keep_their_ids_apart():
    model, batches = models.moved(connection=TABLES, first_layer=2), [IDS.roll(shift, 1) for shift in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda ids: logits(model, ids), batches)), [logits(model, ids) for ids in batches])


@pytest.mark.parametrize("kind", [ONCE, TABLES])
def test_it_compiles_to_one_graph_and_exports(kind):
    model, other = models.moved(connection=kind, first_layer=2), IDS.flip(1)
    expected = logits(model, other)
    exported = torch.export.export(model, (IDS,), {"use_cache": False}).module()
    assert_near(exported(other, use_cache=False).logits, expected)
    model.compile(fullgraph=True, backend="eager")
    logits(model)
    assert_near(logits(model, other), expected)


@pytest.mark.parametrize("kind", [ONCE, TABLES])
def test_it_trains_with_peft_and_checkpointing_and_reloads(kind, plain_folder, tmp_path):
    base = MHCForCausalLM.from_pretrained(plain_folder, connection=kind, checkpoint=True)
    model = hf_mhc.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    trained = {name: p for name, p in models.connections(model).items() if p.requires_grad and "layers.0" in name}
    before = copy.deepcopy(trained)
    hf_mhc.prepare_trainer(training.trainer(model, tmp_path, max_steps=3)).train()
    assert all(not torch.equal(p, before[name]) for name, p in trained.items() if name.endswith(("phi", "table")))
    models.move_adapter(model).eval().save_pretrained(tmp_path / "adapter")
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))
    assert len(hf_mhc.inspect(model, IDS).sublayers) == 6


def test_a_variant_computes_the_weights_that_the_kernels_get():
    class Doubled(hf_mhc.StreamConnection):
        def weights(self):
            return super().weights()._replace(phi=2 * self.phi)

    hf_mhc.register_connection("doubled", Doubled)
    model, expected = models.moved(connection="doubled"), models.moved()
    for name, parameter in models.connections(expected).items():
        parameter.data *= 2 if name.endswith(".phi") else 1
    assert_same(logits(model), logits(expected))
