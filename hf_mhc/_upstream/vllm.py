"""vLLM's private names. Its plugins load in every process, so nothing is imported until it is needed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_mhc._upstream.patches import using_private_api


@using_private_api("vllm")
def served_config(adapter_manager: Any) -> Any:
    """Return the config of the model that this manager of LoRA adapters serves."""
    return getattr(adapter_manager._adapter_manager.model, "config", None)


@using_private_api("vllm")
def adapter_folder(request: Any) -> Path:
    """Return the local folder of a request's adapter. One on the Hub is downloaded, as vLLM is about to do anyway."""
    if Path(request.lora_path).is_dir():
        return Path(request.lora_path)
    from vllm.lora.utils import get_adapter_absolute_path

    return Path(get_adapter_absolute_path(request.lora_path))


@using_private_api("vllm")
def compile_current_forward(decoder: Any) -> None:
    """Make vLLM compile the decoder's current `forward`, and not the family's, which it saw in the constructor."""
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    if isinstance(decoder, TorchCompileWithNoGuardsWrapper) and not decoder.do_not_compile:
        TorchCompileWithNoGuardsWrapper.__init__(decoder, decoder._compile_prefix, decoder._is_encoder)


@using_private_api("vllm")
def collapse_recorded_streams(served: Any, collapse: Callable[[Any], Any]) -> None:
    """Apply `collapse` to the streams, `[1, tokens, n, C]`, before vLLM records a layer's output for a draft model."""
    record = type(served)._record_layer_output

    def record_collapsed(layer: Any, args: Any, output: Any) -> None:
        state = output[0] if isinstance(output, tuple) else output
        # The last layer, and any before `first_layer`, return a single stream.
        record(served, layer, args, collapse(state) if state.ndim == 4 else state)

    served._record_layer_output = record_collapsed


@using_private_api("vllm")
def is_pipelined(served: Any) -> bool:
    """Tell whether vLLM runs this model as one stage of a pipeline."""
    return served.pp_group.world_size > 1


@using_private_api("vllm")
def receive_streams(served: Any, count: int) -> None:
    """Widen the buffers for what the previous stage sends from `[tokens, C]` to `[tokens, count, C]`."""
    allocate = served.make_empty_intermediate_tensors
    # For a family that changes its embeddings in place, vLLM keeps a copy in a second buffer, which must widen too.
    if served._copy_intermediate_hidden_states:
        buffer = served._intermediate_hidden_states_buffer
        served._intermediate_hidden_states_buffer = buffer.unsqueeze(2).repeat(1, 1, count, 1)

    def with_streams(*args: Any, **kwargs: Any) -> Any:
        buffers = allocate(*args, **kwargs)
        buffers["hidden_states"] = buffers["hidden_states"].unsqueeze(1).repeat(1, count, 1)
        return buffers

    served.make_empty_intermediate_tensors = with_streams
