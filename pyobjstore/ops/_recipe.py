"""All that a Library was made from. Its pickle carries this, so that another machine can build it too."""

from __future__ import annotations

import os
from typing import NamedTuple

from pyobjstore.errors import BuildError
from pyobjstore.ops import _cache
from pyobjstore.ops._builder import ensure_built
from pyobjstore.ops._cache import Build
from pyobjstore.ops._request import Request


class Recipe(NamedTuple):
    sources: tuple[str, ...]  # empty for an inline op
    inline: tuple[str, str] | None  # its text, and the suffix for its language
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    cache_dir: str | None

    def build(self) -> Build:
        cache = _cache.open_cache(self.cache_dir)
        if self.inline is None:
            return ensure_built(Request(self.sources, self.flags, self.link_flags), cache)
        while True:
            source = _cache.inline_source(cache, *self.inline)
            try:
                return ensure_built(Request(source, self.flags, self.link_flags), cache)
            except BuildError:
                if os.path.exists(source):  # otherwise it was pruned meanwhile
                    raise

    def own_files(self, build: Build) -> tuple[tuple[str, str], ...]:
        """Digests of the sources and of the headers in their folders. Others may differ between machines."""
        folders = tuple(os.path.dirname(source) + "/" for source in self.sources)
        inputs = build.manifest["inputs"]
        return tuple((path, inputs[path][0]) for path in inputs if path.startswith(folders))

    def build_again(self, own_files: tuple[tuple[str, str], ...]) -> Build:
        """For a Library that arrived in a pickle, which must not turn into other code."""
        advice = "Give each machine the same files, or use ops.load_inline, whose text travels with it"
        if missing := [source for source in self.sources if not os.path.exists(source)]:
            raise BuildError(f"cannot build a pickled Library: {missing[0]!r} is not here. {advice}")
        build = self.build()
        here = dict(self.own_files(build))
        if changed := [path for path, digest in own_files if here.get(path, digest) != digest]:
            raise BuildError(f"{changed[0]!r} is not as it was when a pickled Library was built. {advice}")
        return build
