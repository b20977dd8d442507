"""The wrapper that `share` returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Generic, TypeVar

from pyobjstore import InvalidArgumentError, Ref, put
from pyobjstore._codecs import script
from pyobjstore._tasks.sending import subjects_of, value_of
from pyobjstore._tasks.share.capture import capture
from pyobjstore._tasks.share.captured import Captured

T = TypeVar("T")

_MAX_NAME_BYTES = 200
# A signature takes longer to work out than so little takes to store, and is seldom asked for.
_CHEAP_LOAD_BYTES = 64 * 1024
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__", "__annotations__")


def share(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> SharedFunction[T]:
    """`functools.partial`, by reference: store `fn`, all that it captures and these arguments, once.

    They are stored as they are now. The result pickles to under 1 KiB, and each unpickled copy loads
    its own copy-on-write value when it is first called. A `Ref` among the arguments arrives as its value.
    """
    if not callable(fn):
        raise InvalidArgumentError(f"share needs a function, not a {type(fn).__name__}. For data, use put.")
    target = functools.partial(fn, *args, **kwargs) if args or kwargs else fn
    return SharedFunction(put(capture(target, subjects_of(fn, args, kwargs))), target)


class SharedFunction(Generic[T]):
    # The instance's __dict__ is left to frameworks, which tag trainables with attributes.
    __slots__ = ("__dict__", "__name__", "__weakref__", "_description", "_loaded", "ref")

    def __init__(self, ref: Ref[Any], target: Callable[..., T] | str) -> None:
        """`ref` holds what `capture` made of the target. An unpickled copy knows only the target's name."""
        self.ref = ref
        self._loaded: Captured | None = None
        is_described_later = isinstance(target, str) or ref.nbytes <= _CHEAP_LOAD_BYTES
        self._description = None if is_described_later else _describe(target)
        self.__name__ = target if isinstance(target, str) else _name_of(target)

    @classmethod
    def _around(cls, ref: Ref[Any], loaded: Captured) -> SharedFunction[T]:
        """`loaded` is the value of `ref`. A second load would not have the globals that its classes got."""
        function = cls(ref, loaded.target)
        function._loaded = _with_values(loaded)
        return function

    def __call__(self, /, *args: Any, **kwargs: Any) -> T:
        loaded = self._load_once()
        if loaded.is_at_home():
            return loaded.target(*args, **kwargs)  # type: ignore[no-any-return]
        with loaded.running():
            result = loaded.target(*args, **kwargs)
        # Other functions may run between the steps of these, and install other values.
        if loaded.variables and inspect.isgenerator(result):
            result = _iterate(result, loaded)
        elif loaded.variables and inspect.iscoroutine(result):
            result = _await(result, loaded)
        return result  # type: ignore[no-any-return]

    def load(self) -> Callable[..., T]:
        """A fresh copy of the function or class itself, as a partial if arguments were bound.

        Except in the process that shared it, this sets the module globals that it captured.
        """
        loaded = self._load()
        loaded.install()
        target: Callable[..., T] = loaded.target
        return target

    @contextlib.contextmanager
    def loaded_as_script(self) -> Iterator[Callable[..., T]]:
        """For a worker loop: `load`, with the script's definitions in __main__, where pickle looks."""
        with script.borrowing_main():
            loaded = script.load_task(self._load)
            with loaded.running(insist=True):
                yield loaded.target

    def _load(self) -> Captured:
        return _with_values(self.ref.get())

    def _load_once(self) -> Captured:
        if self._loaded is None:
            self._loaded = self._load()
        return self._loaded

    def _described(self) -> dict[str, Any]:
        if self._description is None:
            is_small = self.ref.nbytes <= _CHEAP_LOAD_BYTES  # but the Refs among its arguments may not be
            self._description = _describe((self.ref.get() if is_small else self._load_once()).target)
        return self._description

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        doc: str | None = self._described()["__doc__"]
        return doc

    def __getattr__(self, name: str) -> Any:
        if name in ("__qualname__", "__signature__", *_FUNCTION_ATTRIBUTES) and name in self._described():
            return self._described()[name]
        raise AttributeError(f"a shared function has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFunction, (self.ref, self.__name__), vars(self) or None

    def __dask_tokenize__(self) -> tuple[str, Any]:
        return "pyobjstore.share", self.ref.__dask_tokenize__()

    def __repr__(self) -> str:
        return f"<shared function {self.__name__}>"


def _with_values(loaded: Captured) -> Captured:
    if type(target := loaded.target) is functools.partial:
        keywords = {name: value_of(value) for name, value in target.keywords.items()}
        loaded.target = functools.partial(target.func, *map(value_of, target.args), **keywords)
    return loaded


def load_now(function: object) -> None:
    """Makes a shared function's classes arrive before those of stored arguments, which may be older."""
    if type(function) is SharedFunction:
        function._load_once()


class _Awaitable:
    def __init__(self, steps: Generator[Any, Any, Any]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._steps


def _iterate(generator: Generator[Any, Any, Any], loaded: Captured) -> Generator[Any, Any, Any]:
    step, argument = generator.send, None
    while True:
        try:
            with loaded.running():
                item = step(argument)
        except StopIteration as end:
            return end.value
        try:
            step, argument = generator.send, (yield item)
        except BaseException as error:
            step, argument = generator.throw, error


async def _await(coroutine: Coroutine[Any, Any, Any], loaded: Captured) -> Any:
    return await _Awaitable(_iterate(coroutine.__await__(), loaded))


def _unwrap(target: Any) -> Any:
    while isinstance(target, functools.partial):
        target = target.func
    return target


def _name_of(target: Any) -> str:
    function = _unwrap(target)
    name = str(getattr(function, "__name__", type(function).__name__))
    return name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")


def _describe(target: Any) -> dict[str, Any]:
    function = _unwrap(target)
    description = {
        "__doc__": function.__doc__,
        "__qualname__": getattr(function, "__qualname__", _name_of(function)),
    }
    with contextlib.suppress(ValueError, TypeError):  # some built-ins have no signature
        signature = inspect.signature(target)
        bound = target.keywords if isinstance(target, functools.partial) else ()
        remaining = [parameter for name, parameter in signature.parameters.items() if name not in bound]
        description["__signature__"] = signature.replace(parameters=remaining)
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        # With these, inspect tells frameworks to iterate over the result, or to await it.
        description.update(zip(_FUNCTION_ATTRIBUTES, (function.__code__, None, None, {}), strict=True))
    return description
