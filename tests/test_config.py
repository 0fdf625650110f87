import json

import pytest
from transformers import AutoConfig

from hf_mhc import MHCConfig, MHCForCausalLM, retrofit
from tests.support import models

BAD_OPTIONS = [
    ({"expansion_rate": 0}, "expansion_rate must be a whole number from 1"),
    ({"expansion_rate": 2.5}, "whole number"),
    ({"expansion_rate": True}, "whole number"),
    ({"expansion_rate": 10**9}, "whole number"),
    ({"sinkhorn_iters": -1}, "sinkhorn_iters must be"),
    ({"gating_init": 0}, "above 0"),
    ({"gating_init": float("nan")}, "finite"),
    ({"checkpoint": "yes"}, "true or false"),
    ({"expansion_rat": 2}, "Did you mean 'expansion_rate'"),
    ({"manifold": "sphere"}, "sphere"),
    ({"manifold": ["simplex"]}, "manifold must be a name"),
    ({"identity_floor": 1.5}, "from 0 to 1"),
    ({"identity_floor": -0.1}, "from 0 to 1"),
    ({"mixing_temperature": 0}, "above 0"),
    ({"history_size": 0}, "whole number from 1"),
    ({"manifold": "permutations", "expansion_rate": 6}, "at most 5 streams"),
    ({"connection": "history", "manifold": "sinkhorn"}, "single row of weights"),
    ({"connection": "history", "manifold": "permutations"}, "single row of weights"),
    ({"connection": "history", "boundary": "learned"}, "has one"),
    ({"manifold": "softmax"}, "is for connection='history'"),
    ({"use_mixture_of_depths": True}, "single residual stream"),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
def test_every_way_in_refuses_a_bad_option(plain_folder, options, message):
    with pytest.raises(ValueError, match=message):
        MHCConfig(models.config(), **options)
    with pytest.raises(ValueError, match=message):
        MHCForCausalLM.from_pretrained(plain_folder, **options)
    plain = models.plain()
    with pytest.raises(ValueError, match=message):
        retrofit(plain, **options)
    assert not models.connections(plain)


@pytest.mark.parametrize(
    ("kind", "idle"),
    [
        ({}, {"history_size": 2}),
        ({"connection": "history"}, {"expansion_rate": 2}),
        ({"manifold": "unconstrained"}, {"mixing_temperature": 2.0}),
    ],
)
def test_an_option_without_effect_draws_a_warning_and_is_not_stored(kind, idle):
    with pytest.warns(UserWarning, match=f"{next(iter(idle))}=.* has no effect"):
        config = MHCConfig(models.config(), **kind | idle)
    assert config.mhc_options == MHCConfig(models.config(), **kind).mhc_options


def test_mixture_of_depths_in_the_base_config_is_refused():
    with pytest.raises(ValueError, match="Mixture-of-depths"):
        MHCConfig(models.config(use_mixture_of_depths=True))


def test_reads_and_writes_reach_the_base_config():
    config = MHCConfig(models.config())
    config.tie_word_embeddings, config.output_hidden_states = True, True
    assert config.hidden_size == 32
    assert config.text_config.tie_word_embeddings and config.text_config.output_hidden_states


def test_stored_form_has_every_option(tmp_path):
    config = MHCConfig(models.config("qwen3"), expansion_rate=2)
    config.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["model_type"], stored["text_config"]["model_type"], stored["format_version"]) == ("mhc", "qwen3", 1)
    assert config.mhc_options.items() <= stored.items()
    assert AutoConfig.from_pretrained(tmp_path).to_dict() | {"_name_or_path": ""} == config.to_dict()


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        MHCConfig.from_dict(MHCConfig().to_dict() | {"format_version": 99})
