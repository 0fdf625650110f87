"""An embedding model around an mHC model. These tests run where sentence-transformers is installed."""

import datasets
import peft
import pytest
import torch

import hf_mhc
from tests.support import models, pushes

library = pytest.importorskip("sentence_transformers", minversion="6")
TEXTS = [f"Row {row} holds {row * 37 % 100}." for row in range(8)]


def encoder(base, adapter, is_routed):
    parts = library.sentence_transformer.modules
    torch.manual_seed(0)
    transformer = parts.Transformer(str(base))
    if not models.connections(transformer):
        hf_mhc.retrofit(transformer.model)
    if adapter == "add_adapter":
        transformer.model.add_adapter(peft.LoraConfig(r=2))
    elif adapter == "get_peft_model":
        transformer.model = hf_mhc.get_peft_model(transformer.model, peft.LoraConfig(r=2))
    width = transformer.model.config.hidden_size
    modules = [transformer, parts.Pooling(width), parts.Dense(width, 8)]
    model = library.SentenceTransformer(modules=[parts.Router({"text": modules})] if is_routed else modules)
    model.model_card_data.local_files_only = True
    model.model_card_data.generate_widget_examples = False
    return model


@pytest.mark.parametrize(
    ("base", "adapter", "is_routed"),
    [
        ("plain_folder", None, False),
        ("plain_folder", "add_adapter", False),
        ("moved_folder", "add_adapter", False),
        ("moved_folder", "get_peft_model", False),
        ("plain_folder", "add_adapter", True),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(base, adapter, is_routed, request, tmp_path):
    def run(checkpoint=None):
        model = encoder(request.getfixturevalue(base), adapter, is_routed)
        sizes = {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        args = library.SentenceTransformerTrainingArguments(str(tmp_path), use_cpu=True, report_to="none", **sizes)
        args.router_mapping = {"query": "text", "answer": "text"} if is_routed else {}
        pairs = datasets.Dataset.from_dict({"query": TEXTS, "answer": TEXTS[::-1]})
        loss = library.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        trainer = library.SentenceTransformerTrainer(model, args, train_dataset=pairs, loss=loss)
        hf_mhc.prepare_trainer(trainer).train(checkpoint)
        assert 3e-3 in trainer.lr_scheduler.base_lrs
        return model.state_dict()

    unbroken = run()
    if adapter and not is_routed:
        saved = hf_mhc.MHCModel.from_pretrained(tmp_path / "checkpoint-3").state_dict()
        key = "layers.1.ffn_hc.modules_to_save.default.bias"
        [found], [expected] = ([each[name] for name in each if name.endswith(key)] for each in (saved, unbroken))
        models.assert_same(found, expected)
    models.assert_same(run(str(tmp_path / "checkpoint-2")), unbroken)


@pytest.mark.parametrize("is_from_folder", [False, True])
@pytest.mark.parametrize("adapter", [None, "add_adapter"])
def test_its_own_push_sends_no_local_path_and_no_other_file(adapter, is_from_folder, moved_folder, hub, tmp_path):
    model = encoder(moved_folder, adapter, is_routed=False)
    if is_from_folder:
        model.save_pretrained(pushes.among_private_files())
    url = model.push_to_hub("tester/encoder", local_model_path="out" if is_from_folder else None)
    sent = hub.repos["tester/encoder"]
    assert url.startswith(f"{hub.url}/tester/encoder/commit/")
    assert {"modules.json", "2_Dense/model.safetensors", "README.md"} <= sent.keys()
    for secret in (str(moved_folder), "Confidential"):
        assert not [name for name, content in sent.items() if secret.encode() in content]
    if adapter is None:
        loaded = library.SentenceTransformer("tester/encoder", device="cpu")
        models.assert_same(loaded.encode(TEXTS, convert_to_tensor=True), model.encode(TEXTS, convert_to_tensor=True))


def test_its_own_private_push_to_a_public_repository_is_refused(moved_folder, hub):
    hub.repos["tester/public"] = {}
    with pytest.raises(ValueError, match="is public"):
        encoder(moved_folder, None, is_routed=False).push_to_hub("tester/public", private=True, exist_ok=True)
    assert not hub.repos["tester/public"]


def test_a_plain_model_keeps_its_own_push(plain_folder, hub):
    model = library.SentenceTransformer(str(plain_folder), device="cpu", local_files_only=True)
    model.push_to_hub("tester/plain")
    assert b"hf-mhc" not in hub.repos["tester/plain"]["README.md"]
