"""Turn C declarations into cffi types, by way of the cache.

Importing the C parser and running it takes some 30 ms, far more than the rest of a load.
So its result is kept beside the builds, in cffi's own precompiled form.
"""

from __future__ import annotations

import contextlib
import io
from typing import Any, NamedTuple

import _cffi_backend

from pyobjstore.errors import InvalidArgumentError
from pyobjstore.ops._checked_json import Fields, read_checked, value_digest, write_checked


class Declarations(NamedTuple):
    ffi: Any
    const_parameters: dict[str, list[bool]]


def load_declarations(text: str, request_folder: str) -> Declarations:
    if not isinstance(text, str):
        raise InvalidArgumentError(f"declarations must be a string of C, such as 'int f(int);', not {text!r}")
    path = f"{request_folder}/declarations-{value_digest([text, _cffi_backend.__version__])}"
    fields = read_checked(path)
    if fields is None:
        fields = _parse(text)
        with contextlib.suppress(OSError):  # a read-only cache still serves
            write_checked(path, fields)
    module: dict[str, Any] = {}
    exec(fields["module"], module)
    return Declarations(module["ffi"], fields["const_parameters"])


def _parse(text: str) -> Fields:
    import cffi
    from cffi import recompiler  # FFI.emit_python_code calls it too, but prints

    from pyobjstore.ops._constness import const_parameters

    ffi: Any = cffi.FFI()
    module = io.StringIO()
    # As read from a header saved on Windows: the compiler takes it, and cffi's parser does not.
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        ffi.cdef(text)
        recompiler.make_py_source(ffi, "op", module)
    except (
        cffi.CDefError,
        cffi.FFIError,
        cffi.VerificationError,
        cffi.VerificationMissing,
        NotImplementedError,
    ) as error:
        raise InvalidArgumentError(
            f"cannot read the declarations: {error}\nWrite them in plain C, each ending in a semicolon, "
            'without #include or extern "C"'
        ) from None
    return {"module": module.getvalue(), "const_parameters": const_parameters(text, ffi)}
