"""The wrapper that `share` returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Generic, TypeVar

from pyobjstore import InvalidArgumentError, Ref, put
from pyobjstore._codecs import script_classes
from pyobjstore._tasks.share.capture import Captured, capture
from pyobjstore._tasks.share.overlay import overlaid, replaced

T = TypeVar("T")

_MAX_NAME_BYTES = 200
# A signature takes longer to work out than so little takes to store, and is seldom asked for.
_CHEAP_LOAD_BYTES = 64 * 1024
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__", "__annotations__")
_kept_for_ray: set[Ref[Any]] = set()


def share(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> SharedFunction[T]:
    """`functools.partial`, by reference: store `fn`, all that it captures and these arguments, once.

    They are stored as they are now. The result pickles to under 1 KiB, and each unpickled copy loads
    its own copy-on-write value when it is first called. A `Ref` among the arguments arrives as its value.
    """
    if not callable(fn):
        raise InvalidArgumentError(f"share needs a function, not a {type(fn).__name__}. For data, use put.")
    target = functools.partial(fn, *args, **kwargs) if args or kwargs else fn
    shared: SharedFunction[T] = SharedFunction(put(capture(target)), target)
    return shared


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

    def __call__(self, /, *args: Any, **kwargs: Any) -> T:
        loaded = self._load_once()
        result: Any
        if not loaded.variables:
            result = loaded.target(*args, **kwargs)
        elif isinstance(_unwrap(loaded.target), type) and not loaded.is_at_home():
            result = loaded.settle()(*args, **kwargs)  # the instance needs the variables after this call
        else:
            with overlaid(self.ref, loaded.variables):
                result = loaded.target(*args, **kwargs)
            if inspect.isgenerator(result):
                result = self._iterate(result, loaded)
            elif inspect.iscoroutine(result):
                result = self._await(result, loaded)
        return result  # type: ignore[no-any-return]

    def load(self) -> Callable[..., T]:
        """A fresh copy of the function or class itself, as a partial if arguments were bound.

        Except in the process that shared it, the module globals that it captured are set for good.
        """
        target: Callable[..., T] = self._load().settle()
        return target

    @contextlib.contextmanager
    def loaded_as_script(self) -> Iterator[Callable[..., T]]:
        """For a trial's worker: `load`, with the script's definitions in __main__, where pickle looks.

        What the block does to the script's classes does not reach the next one.
        """
        try:
            loaded = self._load()
            script_classes.begin_task()
            main = sys.modules["__main__"]
            with replaced({(main, name): value for name, value in loaded.definitions.items()}):
                yield loaded.settle()
        finally:
            script_classes.end_task()

    def _iterate(self, generator: Generator[Any, Any, Any], loaded: Captured) -> Generator[Any, Any, Any]:
        step, argument = generator.send, None
        while True:
            try:
                with overlaid(self.ref, loaded.variables):
                    item = step(argument)
            except StopIteration as end:
                return end.value
            try:
                step, argument = generator.send, (yield item)
            except BaseException as error:
                step, argument = generator.throw, error

    async def _await(self, coroutine: Coroutine[Any, Any, Any], loaded: Captured) -> Any:
        return await _Awaitable(self._iterate(coroutine.__await__(), loaded))

    def _load(self) -> Captured:
        loaded: Captured = self.ref.get()
        if type(target := loaded.target) is functools.partial:
            keywords = {name: _value_of(value) for name, value in target.keywords.items()}
            return loaded._replace(
                target=functools.partial(target.func, *map(_value_of, target.args), **keywords)
            )
        return loaded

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
        if "ray" in sys.modules and _ray_will_load_it_repeatedly():
            _kept_for_ray.add(self.ref)
        return SharedFunction, (self.ref, self.__name__), vars(self) or None

    def __dask_tokenize__(self) -> tuple[str, Any]:
        return "pyobjstore.share", self.ref.__dask_tokenize__()

    def __repr__(self) -> str:
        return f"<shared function {self.__name__}>"


class _Awaitable:
    def __init__(self, steps: Generator[Any, Any, Any]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._steps


def _value_of(argument: Any) -> Any:
    return argument.get() if isinstance(argument, Ref) else argument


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


def _ray_will_load_it_repeatedly() -> bool:
    """Whether Ray is pickling a trainable, remote function or `ray.put` value, as opposed to an argument.

    A pickle keeps its object only until it is first loaded. Ray keeps these pickles for as long as its
    job runs and loads them for every trial, so this process must keep the object as long.
    """
    callers = set()
    frame = inspect.currentframe()
    while frame is not None:
        callers.add((frame.f_globals.get("__name__"), frame.f_code.co_name))
        frame = frame.f_back
    if ("ray._private.serialization", "serialize") in callers:
        return ("ray._private.worker", "put_object") in callers
    return ("ray.cloudpickle.cloudpickle", "dump") in callers
