"""Tiny models with every weight random, and comparisons of tensors. At initialisation, most faults change nothing."""

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_mhc import retrofit
from hf_mhc.core.mhc_layer import MHCLayer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
VOCABULARY = 258
IDS = torch.randint(2, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))


# The options of each variant that the shared tests cover.
VARIANTS = {
    "sinkhorn": {},
    **{name: {"manifold": name} for name in ("permutations", "simplex", "identity", "unconstrained")},
    "grouped": {"connection": "grouped"},
    "history": {"connection": "history"},
    "softmax": {"connection": "history", "manifold": "softmax"},
    "learned": {"boundary": "learned"},
    "tables": {"connection": "grouped", "boundary": "tables"},
    "gains": {"channel_gains": True},
    "history with gains": {"connection": "history", "channel_gains": True},
    "static": {"dynamic": False},
    "static simplex": {"dynamic": False, "manifold": "simplex", "identity_floor": 0.4, "mixing_temperature": 0.5},
    "late": {"first_layer": 1},
    "warm": {"mixing_temperature": 2.0},
}


def config(family="llama", **fields):
    """Return the config of a tiny model of this family."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 1,
    }
    return AutoConfig.for_model(family, **sizes | fields)


def plain(family="llama", **fields):
    """Return a tiny causal language model without mHC, with random weights and in evaluation mode."""
    return randomise_base(AutoModelForCausalLM.from_config(config(family, **fields))).eval()


def moved(family="llama", **options):
    """Return a tiny mHC model whose connections have been moved far from their initial values."""
    return move_connections(retrofit(plain(family), **options))


@torch.no_grad()
def randomise_base(model):
    """Give every parameter a seeded random value in place, including norms and biases, and return the model."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(0.15 * noise if parameter.ndim > 1 else parameter + 0.2 * noise)
    return model


@torch.no_grad()
def move_connections(model, seed=2):
    """Move the connections' parameters far from their initial values, in place, and return the model."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in connections(model).items():
        noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
        if "phi" in name or name.endswith(".weight"):
            parameter.copy_(noise * parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(0.5 + 0.1 * noise if "alpha" in name else 0.5 * noise)
    return model


@torch.no_grad()
def move_adapter(model, seed=4):
    """Add noise to every trainable parameter in place, and return the model."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.2)
    return model


def connections(model):
    """Return the parameters of the model's connections, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if "_hc." in name}


def layers_with_connections(model):
    return [module for module in model.modules() if isinstance(module, MHCLayer)]


def freeze_base(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("_hc." in name)
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits


def gradients(model, ids=IDS):
    """Return the gradients of the language-modelling loss, by the parameter's name."""
    model.zero_grad()
    model(input_ids=ids, labels=ids).loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}


def tokenizer():
    """Return a tokenizer with one token for each byte, and a simple chat template."""
    symbols = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bytewise, pad_token="<pad>", eos_token="<end>", chat_template=template
    )


def save(model, folder):
    """Save the model and a tokenizer in `folder`, and return the folder."""
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def code_in(folder):
    """Return the content of each Python file in a checkpoint's folder, by name."""
    return {file.name: file.read_bytes() for file in folder.glob("*.py") if file.name != "__init__.py"}


def assert_same(actual, expected):
    """Assert that two tensors, or containers of tensors, have the same dtypes and exactly equal values."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, relative=1e-4):
    """Assert that the largest error is within `relative` of the largest expected magnitude.

    It takes tensors, or dictionaries of them, which are compared key by key.
    """
    if isinstance(expected, torch.Tensor):
        actual, expected = {"tensor": actual}, {"tensor": expected}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        if value.numel():
            error, scale = (actual[name].double() - value.double()).abs().max(), value.abs().max()
            assert error <= relative * scale, f"{name}: off by {error:.3g} in {scale:.3g}"
