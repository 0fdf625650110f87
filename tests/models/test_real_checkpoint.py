"""Real pretrained checkpoints compute what their bases do after a retrofit, and work with the commands."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_mhc import MHCForCausalLM, MHCForImageTextToText
from tests.support.models import SMOLLM2, SMOLVLM, assert_same, logits

IMAGE = Image.new("RGB", (64, 64), "red")
PROMPT = "The tide turned at four, and the pilot boat went out to meet the first of the two grain ships"


@pytest.mark.parametrize("name", [SMOLLM2, pytest.param("openai-community/gpt2", marks=pytest.mark.slow)])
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


def test_a_real_vision_language_model_goes_through_the_commands_and_the_pipeline(cli, train, tmp_path):
    turns = [{"role": "user", "content": [{"type": "image", "image": IMAGE}, {"type": "text", "text": "What colour?"}]}]

    def answer(source):
        ask = pipeline("image-text-to-text", source, dtype="float32")
        ask.processor.image_processor.do_image_splitting = False
        return ask.model, ask(text=turns, max_new_tokens=3, return_full_text=False)[0]["generated_text"]

    cli("retrofit", SMOLVLM, tmp_path / "mhc")
    model, text = answer(str(tmp_path / "mhc"))
    assert isinstance(model, MHCForImageTextToText) and "red" in text.lower()
    metrics = train("smollm2-135m/connections", f"model.name_or_path={tmp_path / 'mhc'}", "training.max_steps=2")
    assert metrics["eval_loss"] < metrics["eval_loss_before"]
    assert "red" in answer(str(tmp_path / "out"))[1].lower()
