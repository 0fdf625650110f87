"""The places where another library has no hook, and the one way in which we wrap them.

A patch passes on every call that is not about an mHC model, untouched. Where a newer library no longer fits a patch,
only mHC models get an error. Nothing is imported here: a place is wrapped once its module has been.
"""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import wrapt


class PatchTarget(NamedTuple):
    """A function in another library."""

    # The patches of one feature need each other: if one does not fit, none is used.
    feature: str
    module: str
    function: str
    # The arguments that the wrapper uses by name.
    arguments: tuple[str, ...] = ()


_FSDP = "torch.distributed.fsdp._fully_shard"
# Those with a reference model, and the argument by which users give their own.
TRL_METHODS = {"DPO": ("ref_model",), "KTO": ("ref_model",), "GRPO": (), "RLOO": ()}

PLACES = {
    "trainer.train": PatchTarget("Trainer", "transformers.trainer", "Trainer.train", ("resume_from_checkpoint",)),
    "trainer.optimizer": PatchTarget("Trainer", "transformers.trainer", "Trainer.create_optimizer"),
    "trainer.repository": PatchTarget("Trainer", "transformers.trainer", "Trainer.init_hf_repo"),
    "trainer.push": PatchTarget("Trainer", "transformers.trainer", "Trainer.push_to_hub", ("blocking", "kwargs")),
    "trainer.checkpoint_push": PatchTarget(
        "Trainer", "transformers.trainer", "Trainer._push_from_checkpoint", ("checkpoint_folder",)
    ),
    "peft.wrap": PatchTarget("PEFT", "peft.peft_model", "PeftModel.__init__", ("model", "peft_config")),
    "peft.mix": PatchTarget("PEFT", "peft.mixed_model", "PeftMixedModel.__init__", ("model", "peft_config")),
    "peft.load": PatchTarget("PEFT", "peft.peft_model", "PeftModel.load_adapter", ("model_id", "adapter_name")),
    "peft.swap": PatchTarget("PEFT", "peft.utils.hotswap", "hotswap_adapter_from_state_dict", ("model", "state_dict")),
    "fsdp.state": PatchTarget("FSDP", f"{_FSDP}._fsdp_state", "FSDPState.init", ("modules", "mp_policy")),
    "fsdp.group": PatchTarget(
        "FSDP",
        f"{_FSDP}._fsdp_param_group",
        "FSDPParamGroup.__init__",
        ("params", "modules", "mesh_info", "mp_policy", "offload_policy"),
    ),
    **{
        f"trl.{name}": PatchTarget(
            f"{name}Trainer", f"trl.trainer.{name.lower()}_trainer", f"{name}Trainer.__init__", given
        )
        for name, given in TRL_METHODS.items()
    },
    "sentence_transformers.push": PatchTarget(
        "sentence-transformers",
        "sentence_transformers.base.model",
        "BaseModel.push_to_hub",
        (
            *("repo_id", "private", "token", "revision", "create_pr", "commit_message"),
            *("exist_ok", "local_model_path", "train_datasets", "safe_serialization"),
        ),
    ),
    "vllm.stage": PatchTarget("vLLM", "vllm.model_executor.models.transformers.base", "Base.__init__"),
    "vllm.compile": PatchTarget(
        "vLLM",
        "vllm.model_executor.models.transformers.base",
        "Base._decorate_cls_for_torch_compile",
        ("cls",),
    ),
    "vllm.eagle": PatchTarget(
        "vLLM", "vllm.model_executor.models.transformers.base", "Base.set_aux_hidden_state_layers"
    ),
    "vllm.adapter": PatchTarget(
        "vLLM", "vllm.lora.worker_manager", "WorkerLoRAManager._load_adapter", ("lora_request",)
    ),
}


class PatchedCall(NamedTuple):
    """A call that a patch has caught. Its arguments may be changed before it proceeds."""

    function: Callable[..., Any]
    instance: Any
    bound: inspect.BoundArguments

    @property
    def arguments(self) -> dict[str, Any]:
        return self.bound.arguments

    def proceed(self) -> Any:
        return self.function(*self.bound.args, **self.bound.kwargs)


# Given the instance and each argument in turn, so that it depends on no argument's name.
Concerns = Callable[[Any], bool]


def before(name: str, concerns: Concerns, handler: str) -> None:
    """Hand a call to `handler`, a "module:function", if its instance or one of its arguments `concerns` us."""

    def wrapper(function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if not _any_concerns(concerns, instance, *args, *kwargs.values()):
            return function(*args, **kwargs)
        return _handle(name, handler, function, instance, args, kwargs)

    _install(PLACES[name], wrapper)


def after(name: str, concerns: Concerns, handler: str) -> None:
    """Let a method run, and then show the call to `handler`, if its instance now `concerns` us."""

    def wrapper(function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if _any_concerns(concerns, instance):
            _handle(name, handler, function, instance, args, kwargs)
        return result

    _install(PLACES[name], wrapper)


def require(feature: str) -> None:
    """For an mHC model that is about to use a feature: refuse unless all of its patches fit."""
    for place in PLACES.values():
        if place.feature == feature:
            with using_private_api(place.module):
                function = pkgutil.resolve_name(f"{place.module}:{place.function}")
            for argument in set(place.arguments) - inspect.signature(function).parameters.keys():
                raise _misfit(place.module, f"{place.function} has no argument {argument!r}")


@contextlib.contextmanager
def using_private_api(module: str) -> Iterator[None]:
    """Around the use of a library's private names, for an mHC model."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise _misfit(module, str(error)) from error


def _install(place: PatchTarget, wrapper: Callable[..., Any]) -> None:
    def wrap(module: Any) -> None:
        *path, name = place.function.split(".")
        # A missing name is reported by `require`, to mHC models alone.
        with contextlib.suppress(AttributeError):
            owner = functools.reduce(getattr, path, module)
            setattr(owner, name, _replacement(owner, name, wrapper))

    wrapt.register_post_import_hook(wrap, place.module)


def _replacement(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """Return a plain function, or a static or class method, that hands the calls of `owner.name` to `wrapper`.

    A proxy object would not do: it cannot be pickled or copied, whichever model it is used with.
    """
    original = inspect.getattr_static(owner, name)

    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, None, args, kwargs)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original.__get__(self, type(self)), self, args, kwargs)

    def class_method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original.__get__(None, cls), cls, args, kwargs)

    def named(plain: Callable[..., Any]) -> Any:
        functools.update_wrapper(plain, getattr(original, "__func__", original))
        # Pickle finds a function by these names, and an inherited method's would lead to the parent's.
        if isinstance(owner, type):
            plain.__module__, plain.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        return plain

    if isinstance(original, staticmethod):
        return staticmethod(named(function))
    if isinstance(original, classmethod):
        return classmethod(named(class_method))
    return named(method if isinstance(owner, type) else function)


def _any_concerns(concerns: Concerns, *values: Any) -> bool:
    for value in values:
        # What cannot be told from another model's call is passed on as one.
        with contextlib.suppress(Exception):
            if concerns(value):
                return True
    return False


def _handle(name: str, handler: str, function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    require(PLACES[name].feature)
    with using_private_api(PLACES[name].module):
        handle = pkgutil.resolve_name(handler)
    return handle(PatchedCall(function, instance, inspect.signature(function).bind(*args, **kwargs)))


def _misfit(module: str, cause: str) -> ValueError:
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "(of unknown version)")
    return ValueError(
        f"hf-mhc does not fit {library} {version}: {cause}. Upgrade hf-mhc, or install an earlier {library}."
    )
