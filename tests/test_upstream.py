"""When another library moves a private name, the test that fails here says which."""

import functools
import importlib
import inspect

import pytest

USED = [
    "torch:_C._get_tracing_state",
    "torch:_C._len_torch_dispatch_stack",
    "torch:_C._are_functorch_transforms_active",
    "torch:compiler._is_exporting_flag",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:Tensor._version",
    "torch:nn.Module._apply",
    "torch:_C._FunctionBase._raw_saved_tensors",
    "torch.autograd.forward_ad:_current_level",
    "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._pre_forward",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._post_forward",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup._record_post_forward",
    "transformers:PreTrainedModel._initialize_weights",
    "transformers:PreTrainedModel._keys_to_ignore_on_load_missing",
    "transformers:PreTrainedModel._init_weights",
    "transformers:Trainer._push_from_checkpoint",
    "transformers:PreTrainedModel._can_set_attn_implementation",
    "transformers:PreTrainedModel._can_record_outputs",
    "transformers:PreTrainedModel._can_set_experts_implementation",
    "transformers:PreTrainedModel._hf_peft_config_loaded",
    "transformers:PreTrainedModel._keep_in_fp32_modules_strict",
    "transformers.utils.output_capturing:_CAN_RECORD_REGISTRY",
    "peft:PeftModel._enable_peft_forward_hooks",
    "accelerate.big_modeling:_attach_context_parallel_hooks",
    "peft.utils.constants:DUMMY_TARGET_MODULES",
    "peft.utils.other:set_additional_trainable_modules",
]
# Those that are only ever set on an object, or read from a dictionary, with a module that must mention them.
MENTIONED = {
    "_is_hf_initialized": "transformers.modeling_utils",
    "_adapter_model_path": "transformers.models.auto.auto_factory",
    "_raise_exceptions_for_missing_entries": "transformers.utils.hub",
    "_pp_stage": "transformers.distributed.pipeline_parallel",
    "_fsdp_param_group": "torch.distributed.fsdp._fully_shard._fsdp_state",
    "_pre_forward_hook_handle": "torch.distributed.fsdp._fully_shard._fsdp_state",
    "_post_forward_hook_handle": "torch.distributed.fsdp._fully_shard._fsdp_state",
    "_last_lr": "torch.optim.lr_scheduler",
    "_internal_call": "transformers.trainer",
    "_hf_hook": "accelerate.hooks",
    "_old_forward": "accelerate.hooks",
}


@pytest.mark.parametrize("name", USED)
def test_it_is_where_we_look(name):
    module, _, path = name.partition(":")
    missing = object()
    assert (
        functools.reduce(lambda at, part: getattr(at, part, missing), path.split("."), importlib.import_module(module))
        is not missing
    )


@pytest.mark.parametrize("name", MENTIONED)
def test_it_is_still_in_use(name):
    assert name in inspect.getsource(importlib.import_module(MENTIONED[name]))
