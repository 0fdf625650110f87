import copy

import pytest
import torch

import hf_mhc
from hf_mhc import MHCConfig, MHCForCausalLM, retrofit
from hf_mhc.connections.streams import GroupedConnection
from tests.models.test_families import SUPPORTED
from tests.support import families, models
from tests.support.models import IDS, assert_near, assert_same, logits

# Layers of one, two, three and four sublayers, and parallel blocks of both sorts.
FORMS = ["mamba", "llama", "gemma4_text", "longcat_flash", "cohere", "phi"]


class ByTheFormula(hf_mhc.Connection):
    """With the same parameters. The streams stay as they entered the layer until its end."""

    Options = GroupedConnection.Options
    enter, exit = map(staticmethod, (GroupedConnection.enter, GroupedConnection.exit))

    def start(self):
        return GroupedConnection(self.site).start()

    def read(self, state):
        if self.site.position_in_layer == 0:
            normed = torch.nn.functional.rms_norm(state, state.shape[-2:], eps=self.site.eps).flatten(-2)
            phi = torch.cat([parameter for name, parameter in self.named_parameters() if "phi" in name])
            state = state, (normed @ phi.T).unflatten(-1, (self.site.total_in_layer, 2, -1)), []
        x, projection, writes = state
        z = self.rmsnorm_alpha[:, None] * projection[..., len(writes), :, :] + self.bias.view(2, -1)
        pre, post = z.sigmoid().unsqueeze(-1).unbind(-3)
        hidden = (pre * x).sum(-2) + sum((pre * earlier).sum(-2) * update for earlier, update in writes)
        return hidden, (x, projection, writes, 2 * post)

    @staticmethod
    def write(pending, update):
        x, projection, writes, post = pending
        return x, projection, [*writes, (post, update)]

    @staticmethod
    def settle(state):
        x, _, writes = state
        return x + sum(post * update.unsqueeze(-2) for post, update in writes)


@pytest.mark.parametrize(("family", "n"), [*((family, 2) for family in FORMS), ("llama", 3), ("gemma4_text", 4)])
def test_logits_and_gradients_follow_the_formula(family, n, own_registries):
    hf_mhc.register_connection("formula", ByTheFormula)
    actual, expected = (
        models.move_connections(retrofit(families.plain(family), connection=kind, expansion_rate=n))
        for kind in ("grouped", "formula")
    )
    assert_near(logits(actual), logits(expected))
    assert_near(*(models.gradients(models.freeze_base(model)) for model in (actual, expected)), 1e-3)


@pytest.mark.parametrize("family", [pytest.param(f, marks=[] if f in FORMS else [pytest.mark.slow]) for f in SUPPORTED])
def test_every_family_starts_exactly_and_then_moves(family):
    model = families.plain(family)
    expected = logits(model)
    assert_near(logits(retrofit(model, connection="grouped")), expected)
    assert not torch.allclose(logits(models.move_connections(model)), expected, atol=1e-5)


@pytest.mark.parametrize("family", FORMS[1:])
def test_in_bf16_the_start_is_exact_to_the_bit(family):
    plain = families.plain(family).bfloat16()
    assert_same(logits(retrofit(copy.deepcopy(plain), connection="grouped")), logits(plain))


@pytest.mark.parametrize("options", [{}, {"expansion_rate": 1}, {"dynamic": False, "boundary": "learned"}], ids=str)
def test_it_passes_the_check(options):
    hf_mhc.check_connection("grouped", **options)


def test_a_layer_stores_one_projection():
    layer = models.layers_with_connections(retrofit(families.plain("gemma4_text"), connection="grouped"))[0]
    matrices = {name: tuple(p.shape) for name, p in models.connections(layer).items() if p.ndim == 2}
    assert matrices == {"attn_hc.phi": (4, 64), "attn_hc.phi_later": (8, 64)}


@pytest.mark.parametrize(
    ("options", "first", "last"),
    [
        ({"connection": "grouped"}, [1, 1], [1, 1]),
        ({"connection": "grouped", "stream_start": "blocks"}, [0.5, 0.1], [0.1, 0.5]),
        ({"connection": "grouped", "stream_start": "blocks", "expansion_rate": 1}, [0.2], [0.2]),
        ({"stream_start": "blocks", "expansion_rate": 1}, [0.2], [0.2]),
    ],
    ids=str,
)
def test_the_writes_start_small_only_with_blocks(options, first, last):
    sublayers = hf_mhc.inspect(MHCForCausalLM(MHCConfig(models.config(), **options)), IDS).sublayers
    assert (sublayers[0]["post"], sublayers[-1]["post"]) == (pytest.approx(first), pytest.approx(last))


def test_a_manifold_is_refused():
    with pytest.raises(ValueError, match="manifold must be identity, not 'sinkhorn'"):
        retrofit(models.plain(), connection="grouped", manifold="sinkhorn")


def test_tables_give_each_stream_its_tokens_own_row():
    model, seen = models.moved(**models.VARIANTS["tables"]), []
    entry = model.model.layers[0].entry_hc
    entry.register_forward_hook(lambda _, args, output: seen.append(output[0]))
    logits(model)
    assert_near(seen[0], model.model.embed_tokens(IDS)[..., None, :] + entry.table[IDS].unflatten(-1, (2, -1)))


def test_tables_refuse_embeddings_by_name():
    model = models.moved(**models.VARIANTS["tables"])
    with pytest.raises(ValueError, match="boundary='tables' needs each token's id"):
        model(inputs_embeds=model.get_input_embeddings()(IDS))


@pytest.mark.parametrize("size", [models.VOCABULARY + 6, models.VOCABULARY - 6])
def test_tables_follow_a_new_vocabulary(size, tmp_path):
    model, ids = models.moved(**models.VARIANTS["tables"]), IDS % 200
    before = logits(model, ids)
    model.resize_token_embeddings(size)
    assert_near(logits(model, ids)[..., :200], before[..., :200])
    last = torch.tensor([[5, size - 1]])
    expected = logits(model, last)
    model.save_pretrained(tmp_path)
    assert_same(logits(MHCForCausalLM.from_pretrained(tmp_path), last), expected)
