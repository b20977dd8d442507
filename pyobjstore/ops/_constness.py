"""Which parameters point to const. cffi's types do not say, so its C parser is asked directly."""

from __future__ import annotations

import re
from typing import Any

import cffi
from pycparser import CParser, c_ast

# What cffi takes and a C parser does not: comments, directives, calling conventions and its own "...".
_COMMENT = r"(?s)/\*.*?\*/|//(?:\\.|[^\n])*"
_DIRECTIVE_OR_CONVENTION = r"(?ms)^\s*#(?:\\.|[^\n])*|\b(?:__cdecl|__stdcall|WINAPI)\b"
_UNSPECIFIED = r"\.\.\.(?!\s*\))"
_MAYBE_BUILT_IN = r"\b(?:\w+_t|FILE|bool)\b"


def const_parameters(text: str, ffi: Any) -> dict[str, list[bool]]:
    """For each function in `text`, which `ffi` has accepted, whether each parameter points to const."""
    text = re.sub(_DIRECTIVE_OR_CONVENTION, " ", re.sub(_COMMENT, " ", text))
    text = re.sub(_UNSPECIFIED, " struct { int unspecified; } ", text)
    built_in = [name for name in set(re.findall(_MAYBE_BUILT_IN, text)) if _is_type(name, ffi)]
    typedefs: dict[str, Any] = {}
    functions = {}
    for node in CParser().parse("".join(f"typedef int {name};" for name in built_in) + text).ext:
        if isinstance(node, c_ast.Typedef):
            typedefs[node.name] = _resolved(node.type, typedefs)
        elif isinstance(node, c_ast.Decl):
            declared, _ = _resolved(node.type, typedefs)
            if isinstance(declared, c_ast.FuncDecl):
                parameters = [p.type for p in declared.args or () if not isinstance(p, c_ast.EllipsisParam)]
                functions[node.name] = [_points_to_const(parameter, typedefs) for parameter in parameters]
    return functions


def _is_type(name: str, ffi: Any) -> bool:
    try:
        ffi.typeof(name)
    except (cffi.CDefError, cffi.FFIError):
        return False
    return True


def _resolved(declared: Any, typedefs: dict[str, Any]) -> tuple[Any, bool]:
    """The type behind any typedef, and whether it is const. An array is const if its items are."""
    if isinstance(declared, c_ast.ArrayDecl):
        return declared, _resolved(declared.type, typedefs)[1]
    is_const = "const" in getattr(declared, "quals", ())
    if isinstance(declared, c_ast.TypeDecl) and isinstance(declared.type, c_ast.IdentifierType):
        meant, was_const = typedefs.get(declared.type.names[0], (declared, False))
        return meant, is_const or was_const
    return declared, is_const


def _points_to_const(parameter: Any, typedefs: dict[str, Any]) -> bool:
    declared, is_const = _resolved(parameter, typedefs)
    if isinstance(declared, c_ast.PtrDecl):
        return _resolved(declared.type, typedefs)[1]
    return is_const and isinstance(declared, c_ast.ArrayDecl)
