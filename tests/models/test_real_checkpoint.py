import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_mhc import MHCForCausalLM
from tests.support.models import SMOLLM2, assert_same, logits

PROMPT = "The tide turned at four, and the pilot boat went out to meet the first of the two grain ships"


@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
@pytest.mark.parametrize(
    ("dtype", "rates", "tolerance"), [(torch.float32, [1, 2, 4, 8], 1e-3), (torch.bfloat16, [2, 4], 0)]
)
def test_a_real_checkpoint_starts_as_its_base(name, dtype, rates, tolerance):
    ids = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    expected, text = logits(base, ids), base.generate(ids, max_new_tokens=12, do_sample=False)
    for n in rates:
        model = MHCForCausalLM.from_pretrained(name, dtype=dtype, expansion_rate=n)
        torch.testing.assert_close(logits(model, ids), expected, rtol=0, atol=tolerance)
        assert_same(model.generate(ids, max_new_tokens=12, do_sample=False), text)
