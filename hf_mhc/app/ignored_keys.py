"""Find the keys of a recipe that its other keys leave without effect."""

from pathlib import Path
from typing import Any

# These keys are not reported while they have their default value.
_DEFAULTS = {"data.train_split": "train", "data.eval_split": "test", "data.documents": "lines"}


def ignored_keys(values: dict[str, Any]) -> dict[str, str]:
    """Return each dotted key that has no effect, with a remedy. A feature that is explicitly off may keep its keys."""

    def at(key: str) -> Any:
        return value_at(values, key)

    train, held_out = (_source_names(at(f"data.{part}")) for part in ("train", "eval"))
    has_mhc = at("model.mhc.enabled") is not None or at("model.use_mhc") is not None
    has_txt = any(".txt" in name.lower() for name in train + held_out)
    # Each rule holds some keys, whether they have an effect, and the remedy if not.
    rules = [
        (["lora"], at("tune") == "lora", "Set tune to lora"),
        (["connection_lr", "temperature_schedule", "diagnostics"], has_mhc, "Set model.mhc.enabled to true"),
        (["data.subset"], _has_splits(train + held_out), "Give a folder or a data set that has subsets"),
        (["data.train_split"], _has_splits(train), "Give a folder or a data set as data.train"),
        (["data.eval_split"], _has_splits(held_out), "Give a folder or a data set as data.eval"),
        (["data.documents"], _has_splits(train + held_out) or has_txt, "It is for .txt files: give one"),
        (
            ["training.hub_model_id", "training.hub_private_repo", "training.hub_revision"],
            at("training.push_to_hub") is not None,
            "Set training.push_to_hub to true",
        ),
        (
            ["training.hub_strategy", "training.hub_always_push"],
            False,
            "A recipe pushes once, at its end: use hf-mhc push",
        ),
        (["training.eval_steps", "training.eval_delay"], at("training.eval_strategy"), "Set training.eval_strategy"),
        (
            ["training.optim_args", "training.optim_target_modules"],
            at("training.optim") != "muon",
            "Choose another optim",
        ),
        (["data.shuffle_buffer"], at("data.streaming") is not None, "Set data.streaming to true"),
        (["training.num_train_epochs"], at("training.max_steps") in (None, -1), "Set training.max_steps to null"),
        (["training.warmup_steps"], at("training.lr_scheduler_type") != "constant", "Choose constant_with_warmup"),
        (["training.save_on_each_node"], False, "Only the first machine saves checkpoints: set it to false"),
        (["training.logging_nan_inf_filter"], False, "A run stops at a loss that is not finite: lower the rates"),
        (
            [
                "training.train_sampling_strategy",
                "training.dataloader_num_workers",
                "training.dataloader_prefetch_factor",
            ],
            not at("data.streaming"),
            "Turn data.streaming off",
        ),
    ]
    remedies = {key: remedy for keys, has_effect, remedy in rules if not has_effect for key in keys}
    return {key: remedy for key, remedy in remedies.items() if at(key) and at(key) != _DEFAULTS.get(key)}


def value_at(values: Any, key: str) -> Any:
    """Return the value at a dotted key, or None if there is none."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _source_names(given: object) -> list[str]:
    entries = given if isinstance(given, list) else [given]
    return [str(each.get("source") if isinstance(each, dict) else each) for each in entries if each]


def _has_splits(names: list[str]) -> bool:
    """Return whether any source could have splits and subsets, which a single file cannot."""
    return not all(Path(name).expanduser().is_file() for name in names)
