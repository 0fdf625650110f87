import peft
import pytest
from transformers import AutoModelForCausalLM

import hf_mhc
from hf_mhc.integrations.peft.merging import merged
from tests.support import models

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|embedding)")


@pytest.mark.parametrize("has_mhc", [True, False])
@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["lm_head"], "use_dora": True}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [int(models.IDS[0, 0])]}, False),
    ],
    ids=str,
)
def test_a_merge_into_tied_weights_gives_the_model_that_was_trained(settings, stays_tied, has_mhc, tmp_path):
    model, config = models.plain(tie_word_embeddings=True, num_hidden_layers=1), peft.LoraConfig(**settings)
    model = hf_mhc.get_peft_model(hf_mhc.retrofit(model), config) if has_mhc else peft.get_peft_model(model, config)
    expected = models.logits(models.move_adapter(model).eval())
    merged(model).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    models.assert_near(models.logits(loaded), expected)
    assert loaded.config.tie_word_embeddings == stays_tied
