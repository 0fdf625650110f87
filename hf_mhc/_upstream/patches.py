"""The functions of other libraries that we monkeypatch for lack of a hook, and the code that installs the patches.

A monkeypatch passes on unchanged every call that is not about an mHC model. If a newer library no longer fits a patch,
only mHC models get an error. No such library is imported here: each function is patched when its module is imported.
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

    # The patches of one feature depend on each other, so if one does not fit, an mHC model cannot use the feature.
    feature: str
    module: str
    function: str
    # The handler uses these arguments by name, so the function must still have them.
    arguments: tuple[str, ...] = ()


_FSDP = "torch.distributed.fsdp._fully_shard"
# These TRL trainers load a reference model. Each is listed with any argument by which users pass their own.
TRL_METHODS = {"DPO": ("ref_model",), "KTO": ("ref_model",), "GRPO": (), "RLOO": ()}

TARGETS = {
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
            "repo_id",
            "private",
            "token",
            "revision",
            "create_pr",
            "commit_message",
            "exist_ok",
            "local_model_path",
            "train_datasets",
            "safe_serialization",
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
    """A call that a monkeypatch has intercepted. A handler may change `arguments` before it calls `proceed`."""

    function: Callable[..., Any]
    instance: Any
    bound: inspect.BoundArguments

    @property
    def arguments(self) -> dict[str, Any]:
        return self.bound.arguments

    def proceed(self) -> Any:
        """Call the original function with `arguments`, and return its result."""
        return self.function(*self.bound.args, **self.bound.kwargs)


# A predicate tells whether a call is about an mHC model. It is given the instance and each argument in turn, so that
# it goes on working if the library renames an argument.
Predicate = Callable[[Any], bool]


def before(name: str, applies_to: Predicate, handler: str) -> None:
    """Monkeypatch a function so that `handler`, a "module:function", runs in its place.

    That happens only if the instance or one of the arguments satisfies `applies_to`.
    """

    def wrapper(function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if not _applies_to_any(applies_to, instance, *args, *kwargs.values()):
            return function(*args, **kwargs)
        return _handle(name, handler, function, instance, args, kwargs)

    _install(TARGETS[name], wrapper)


def after(name: str, applies_to: Predicate, handler: str) -> None:
    """Monkeypatch a method so that `handler` runs after it, if the instance then satisfies `applies_to`."""

    def wrapper(function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if _applies_to_any(applies_to, instance):
            _handle(name, handler, function, instance, args, kwargs)
        return result

    _install(TARGETS[name], wrapper)


def require(feature: str) -> None:
    """Raise a ValueError unless all monkeypatches of a feature fit. Call it when an mHC model is about to use that."""
    for target in TARGETS.values():
        if target.feature == feature:
            with using_private_api(target.module):
                function = pkgutil.resolve_name(f"{target.module}:{target.function}")
            if missing := set(target.arguments) - inspect.signature(function).parameters.keys():
                raise _incompatibility(target.module, f"{target.function} has no argument {min(missing)!r}")


@contextlib.contextmanager
def using_private_api(module: str) -> Iterator[None]:
    """Turn a missing private name of this library into an error that names the library's version and the remedy."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise _incompatibility(module, str(error)) from error


def _install(target: PatchTarget, wrapper: Callable[..., Any]) -> None:
    def wrap(module: Any) -> None:
        *path, name = target.function.split(".")
        # `require` reports a missing function later, so that users of plain models never see the error.
        with contextlib.suppress(AttributeError):
            owner = functools.reduce(getattr, path, module)
            setattr(owner, name, _replacement(owner, name, wrapper))

    wrapt.register_post_import_hook(wrap, target.module)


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

    def with_original_name(replacement: Callable[..., Any]) -> Any:
        functools.update_wrapper(replacement, getattr(original, "__func__", original))
        # Pickle finds a function by these names, and an inherited method's would lead to the parent's.
        if isinstance(owner, type):
            replacement.__module__ = owner.__module__
            replacement.__qualname__ = f"{owner.__qualname__}.{name}"
        return replacement

    if isinstance(original, staticmethod):
        return staticmethod(with_original_name(function))
    if isinstance(original, classmethod):
        return classmethod(with_original_name(class_method))
    return with_original_name(method if isinstance(owner, type) else function)


def _applies_to_any(applies_to: Predicate, *values: Any) -> bool:
    for value in values:
        # A predicate may fail on a value of a type that it does not expect. That must not break a plain model's call.
        with contextlib.suppress(Exception):
            if applies_to(value):
                return True
    return False


def _handle(name: str, handler: str, function: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    require(TARGETS[name].feature)
    with using_private_api(TARGETS[name].module):
        handle = pkgutil.resolve_name(handler)
    return handle(PatchedCall(function, instance, inspect.signature(function).bind(*args, **kwargs)))


def _incompatibility(module: str, cause: str) -> ValueError:
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "(of unknown version)")
    return ValueError(
        f"hf-mhc does not fit {library} {version}: {cause}. Upgrade hf-mhc, or install an earlier {library}."
    )
