"""The routes by which a model gets to the Hub. Each works in the folder `out`, among files that must stay there."""

from pathlib import Path

import peft
from transformers import Trainer

import hf_mhc
from hf_mhc import MHCForCausalLM
from hf_mhc.cli import main
from tests.support import models, training


def adapter(base):
    model = hf_mhc.get_peft_model(MHCForCausalLM.from_pretrained(base, expansion_rate=2), peft.LoraConfig())
    return models.move_adapter(model).eval()


def among_private_files():
    Path("out/runs").mkdir(parents=True, exist_ok=True)
    for name in ("rows.jsonl", "train.log", "runs/events", "stream-1-of-1.pt", "notes.txt"):
        Path("out", name).write_text("Confidential")
    return "out"


def by_command(model, repo, private=False, revision=None):
    models.save(model, among_private_files())
    flags = [*(["--private"] if private else []), *(["--revision", revision] if revision else [])]
    assert main(["push", "out", repo, "--traceback", *flags]) == 0


def by_method(model, repo, **where):
    model.push_to_hub(repo, **where)


def by_saving(model, repo, **where):
    model.save_pretrained(among_private_files(), push_to_hub=True, repo_id=repo, **where)


def by_trainer(model, repo, private=None, revision=None):
    arguments = {"push_to_hub": True, "hub_model_id": repo, "hub_private_repo": private, "hub_revision": revision}
    hf_mhc.prepare_trainer(training.trainer(model, among_private_files(), **arguments)).push_to_hub()


class Extending(Trainer):
    def push_to_hub(self, **kwargs):
        return super().push_to_hub("Extended", **kwargs)


def by_subclass(model, repo, private=None, revision=None):
    args = training.trainer(model, among_private_files(), hub_model_id=repo, hub_private_repo=private).args
    Extending(model, args, processing_class=models.tokenizer()).push_to_hub(blocking=False, revision=revision).result()


ROUTES = [by_command, by_method, by_saving, by_trainer, by_subclass]
WITH_TOKENIZER = (by_command, by_trainer, by_subclass)
