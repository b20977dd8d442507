"""A script's functools.singledispatch functions, which cloudpickle alone refuses."""

import pyobjstore
from tests.support import run_script


def test_a_scripts_dispatchers_reach_workers_with_all_that_is_registered():
    run_script("""
        import collections.abc, functools, pyobjstore

        class Point:
            @functools.singledispatchmethod
            def scale(self, by):
                return "any"

            @scale.register
            def _(self, by: int):
                return "int"

        @functools.singledispatch
        def show(value):
            "Shows."
            return "?" if value else show(1)

        @show.register
        def _(value: collections.abc.Sequence):
            return "".join(map(show, value))

        show.register(int, str)
        show.register(Point, lambda point: point.scale(1) + point.scale(1.0))
        show(iter([]))  # its cache now has a class that cannot be pickled
        cached = functools.cache(show)
        wrapped = functools.wraps(show)(lambda value: show(value))

        def extend():
            wrapped.register(float, repr)
            return cached(1.5), show.__name__, show.__doc__

        with pyobjstore.Executor(1) as pool:
            for function in (show, cached, wrapped, pyobjstore.share(show), pyobjstore.put(show).get()):
                assert pool.submit(function, (2, (None, Point()), 1.5)).result() == "21intany?"
            assert pool.submit(extend).result() == ("1.5", "show", "Shows.")
            assert pool.submit(show, 1.5).result() == "?"
            show.register(float, lambda value: "float")
            assert pool.submit(show, 1.5).result() == "float"
    """)


def test_share_follows_the_implementations_of_a_modules_dispatcher(user_module):
    module = user_module(
        "dispatching",
        """
        import functools
        FACTOR = None

        @functools.singledispatch
        def scale(value): ...

        @scale.register(int)
        def scale_int(value):
            return value * FACTOR
        """,
    )
    module.FACTOR = 3
    with pyobjstore.Executor(1) as pool:
        assert pool.submit(pyobjstore.share(module.scale), 2).result() == 6
