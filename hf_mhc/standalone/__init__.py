"""A checkpoint's own code, `modeling_mhc.py`, made from this package's source whenever a config is saved.

A config only chooses among the built-in parts. No text of it, and no user's code, gets into the file.
"""

import ast
import functools
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from hf_mhc import options
from hf_mhc.config import AUTO_CLASSES, MHCConfig
from hf_mhc.connections import StreamConnection
from hf_mhc.connections.registry import CONNECTIONS
from hf_mhc.manifolds.base import MANIFOLDS
from hf_mhc.models import families
from hf_mhc.models.layout import Layout
from hf_mhc.standalone.bundle import Bundle, Choices, source_of

_ROOT = f"{__name__}.modeling"
# Those in `modeling.py` that do the work of the kernels' dispatch, of pydantic, and of classes that pickle.
_STAND_INS = {
    "hf_mhc.kernels.dispatch.read": "read_streams",
    "hf_mhc.kernels.dispatch.write": "write_streams",
    "hf_mhc.manifolds.base.named": "manifold_named",
    "hf_mhc.mixins.combine": "in_front",
    "hf_mhc.connections.registry.CONNECTIONS": "CONNECTIONS",
}
# These only shorten the file. Each names something that saves time or memory, or that serves a feature of the package.
_KNOWN = {
    # As under torch.func, everything is an ordinary operation, and autograd finds the gradients.
    "is_transformed()": "True",
    "made_again(x, widen, streams)": "None",
    "made_again(moved, lambda kept: widen(kept) - origin(widen(kept)), streams)": "None",
    "type(self.manifold) is Sinkhorn": "False",
    "hasattr(parameter, 'device_mesh')": "False",
    "'_old_forward' in vars(instance)": "False",
    "execution_device(layer)": "None",
    "registry.typed(config.mhc_options)": "config.mhc_options",
    "options.first_layer >= len(layers)": "False",
    "self.mhc_followed != self.mhc_config.option_values": "False",
    "'expansion_rate' not in last.kind.Options.model_fields": "False",
    "is_traced = torch.is_grad_enabled() and (not output_streams) and (not torch.compiler.is_compiling())": "None",
    "is_traced": "False",
    "self.checksum_as_loaded = None": "None",
    "self.follows_config = True": "None",
    "is_recorded = torch.is_grad_enabled() and (not torch.compiler.is_compiling())": "None",
    "is_recorded": "False",
    "shown = {}": "None",
    "shown": "False",
    "_ROLES": repr(tuple(StreamConnection.roles)),
    "any((parameter.is_meta for parameter in self.parameters()))": "True",
}
_KNOWN_AT_DEFAULT = {
    "channel_gains": {"options.channel_gains": "False"},
    "boundary": {
        "options.boundary == 'learned'": "False",
        "'enter' in boundaries": "False",
        "'exit' in boundaries": "False",
        "EXIT in modules": "False",
        "entry is None": "True",
    },
    "full_prec_under_bitnet": {"_with_ternary_phi": "None"},
}
_KNOWN_WITHOUT_TABLES = {
    "options.boundary == 'tables'": "False",
    "config.mhc['boundary'] == 'tables'": "False",
    "wiring.needs_token_ids": "False",
    "self.mhc_wiring.needs_token_ids": "False",
    "last.needs_token_ids": "False",
}
_KNOWN_IN_PLAIN_LAYERS = {
    "self.parallel": "False",
    "len(branches) == 1": "True",
    "plan.prepare is not None": "False",
    "plan.finish is None": "True",
}
_MEMBERS = {
    "FamilyDecoder._deepstack_process": True,
    "KeepsItsDtype._apply": True,
}
_HAND_OVER = f"""
# Where hf-mhc is installed, its classes take over, and run the connections on fused kernels.
try:
    from hf_mhc import {", ".join(dict.fromkeys(AUTO_CLASSES.values()))}
except ImportError:
    pass
"""


class Parts(NamedTuple):
    """The names of a model's built-in parts. One that is a user's own is None, and a manifold that is no class ""."""

    connection: str | None
    manifold: str | None
    layout: str | None
    unused_options: tuple[str, ...] = ()
    has_tables: bool = False

    @property
    def is_complete(self) -> bool:
        return None not in self


def parts_of(config: MHCConfig) -> Parts:
    kind, model_type = _built_in(CONNECTIONS, "connections", config.connection), config.get_text_config().model_type
    has_manifold = kind is not None and issubclass(CONNECTIONS[kind], StreamConnection)
    layouts = (name for name, layout in families.BUILT_IN.items() if families.FAMILIES.get(name) == layout)
    return Parts(
        kind,
        _built_in(MANIFOLDS, "manifolds", config.manifold) if has_manifold else "",
        next((name for name in layouts if name == model_type), None),
        tuple(name for name in _KNOWN_AT_DEFAULT if getattr(config, name) == options.defaults(kind)[name]),
        config.boundary == "tables",
    )


def code_for(config: MHCConfig) -> str:
    return _code(parts_of(config))


def bundle_of(parts: Parts) -> Bundle:
    tables = _table("CONNECTIONS", CONNECTIONS, parts.connection) + _table("MANIFOLDS", MANIFOLDS, parts.manifold)
    defaults = textwrap.fill(
        repr(options.defaults(parts.connection)).replace(": ", ":"), 100, subsequent_indent=" " * 12
    )
    appended = {
        _ROOT: f"{tables}DEFAULTS = {defaults.replace(':', ': ')}\nLEFT_OUT = {parts.unused_options}",
        families.__name__: f"FAMILIES = {{{_layout_entry(parts.layout)}}}",
    }
    known, layout = dict(_KNOWN), families.BUILT_IN.get(parts.layout or "")
    for name in parts.unused_options:
        known |= _KNOWN_AT_DEFAULT[name]
    if not parts.has_tables:
        known |= _KNOWN_WITHOUT_TABLES
    if type(layout) is Layout and not layout.parallel:
        known |= _KNOWN_IN_PLAIN_LAYERS
    # All that a layer's own `__call__` does here is to bring it the token ids.
    for_tables = ("MHCLayer.__call__", "MHCPreTrainedModel.resize_token_embeddings")
    members = _MEMBERS | dict.fromkeys(for_tables, parts.has_tables)
    return Bundle(Choices(_ROOT, appended, _STAND_INS, known, members))


@functools.cache
def _code(parts: Parts) -> str:
    return bundle_of(parts).text() + _HAND_OVER


def _built_in(table: Mapping[str, type], package: str, wanted: str) -> str | None:
    """Each has a file of its name."""
    return wanted if wanted in table and table[wanted].__module__ == f"hf_mhc.{package}.{wanted}" else None


def _table(title: str, table: Mapping[str, type], name: str | None) -> str:
    if not name:
        return f"{title} = {{}}\n"
    kind = table[name]
    return f'from {kind.__module__} import {kind.__name__}\n{title} = {{"{name}": {kind.__name__}}}\n'


def _layout_entry(name: str | None) -> str:
    """As the table of families has it."""
    nodes = (node for node in ast.walk(ast.parse(source_of(families.__name__) or "")) if isinstance(node, ast.Dict))
    rows = (row for node in nodes for row in zip(node.keys, node.values, strict=True))
    found = (value for key, value in rows if isinstance(key, ast.Constant) and name in str(key.value).split())
    return next((f'"{name}": {ast.unparse(value)}' for value in found), "")
