from huggingface_hub import ModelCard

from hf_mhc import MHCConfig
from hf_mhc.integrations.cards import describe
from tests.support import hub, models, processes


def test_every_way_of_pushing_loads_back_by_name(plain_folder, moved_folder, tmp_path):
    with hub.serve() as server:
        server.repos["maker/base"] = {path.name: path.read_bytes() for path in plain_folder.iterdir()}
        processes.python(
            """
            import sys, hf_mhc
            from hf_mhc.cli import main
            from tests.support import models, training
            from transformers import AutoModelForCausalLM

            def check(repo):
                models.assert_same(models.logits(AutoModelForCausalLM.from_pretrained(repo)), models.logits(model))

            model = models.move_connections(hf_mhc.MHCForCausalLM.from_pretrained("maker/base"))
            model.push_to_hub("tester/direct", max_shard_size="40KB")
            check("tester/direct")
            model.save_pretrained("saved", push_to_hub=True, repo_id="tester/on-save")
            check("tester/on-save")
            assert main(["push", "saved", "tester/command"]) == 0
            check("tester/command")

            for name, prepare in (("stock", lambda trainer: trainer), ("prepared", hf_mhc.prepare_trainer)):
                trainer = prepare(training.trainer(model, name, push_to_hub=True, hub_model_id=f"tester/{name}"))
                trainer.train()
                trainer.push_to_hub()
                model.eval()
                check(f"tester/{name}")
            """,
            cwd=tmp_path,
            **server.client_environment(tmp_path / "home"),
        )
    for name in ("direct", "on-save", "command", "stock", "prepared"):
        files = server.repos[f"tester/{name}"]
        card = ModelCard(files["README.md"].decode())
        assert "modeling_mhc.py" in files
        assert card.data.base_model == "maker/base"
        assert "mhc" in card.data.tags
        if name == "stock":  # Trainer writes the text of its card itself.
            continue
        for phrase in ("`maker/base`", "| `expansion_rate` | 4 |", "pip install", f"from_pretrained('tester/{name}')"):
            assert phrase in card.text, name


def test_the_card_keeps_its_authors_text_and_one_section():
    card = ModelCard("---\nlicense: mit\n---\n# Mine\n\nMy words.\n")
    describe(card, MHCConfig(models.config(), expansion_rate=2), "tester/model")
    describe(card, MHCConfig(models.config(), expansion_rate=3), "tester/model")
    assert card.data.license == "mit" and "My words." in card.text
    assert card.text.count("`expansion_rate`") == 1 and "| `expansion_rate` | 3 |" in card.text


def test_a_base_models_name_stays_text():
    card = describe(ModelCard("---\n{}\n---\n"), MHCConfig(models.config(), "a`<b>\n# c\\1"), "tester/model")
    assert "`` a`<b> # c\\1 ``" in card.text
    assert card.data.base_model is None
