"""The public API against a dictionary, in a store so small that it keeps spilling."""

import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import pyobjstore
from tests.store.helpers import pattern

names = st.sampled_from("abc")
optional_names = st.none() | names
sizes = st.sampled_from([0, 100, 16_000, 17_000, 300_000, 900_000, 3_000_000])
picks = st.integers(0, 1000)


class StoreAgainstDictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = pyobjstore.Store(capacity="2MiB", spill_dir=self.folder.name)
        self.objects = {}  # number -> (size, the child's number or None); deleted ones leave
        self.made = 0
        self.named = {}
        self.refs, self.values, self.pickles = [], [], []  # each of (number, thing)

    def add(self, size, child, name, replace, make):
        self.made += 1
        if name in self.named and not replace:
            with pytest.raises(pyobjstore.NameTakenError):
                make(pattern(size, self.made))
            return
        self.refs.append((self.made, make(pattern(size, self.made))))
        self.objects[self.made] = size, child
        if name:
            self.named[name] = self.made

    @rule(size=sizes, name=optional_names, replace=st.booleans())
    def put(self, size, name, replace):
        replace = replace and name is not None
        self.add(size, None, name, replace, lambda array: self.store.put(array, name, replace=replace))

    @rule(size=sizes, name=optional_names)
    def create(self, size, name):
        def make(array):
            with self.store.create(size, "uint8", name) as draft:
                draft.array += array
            return draft.ref

        self.add(size, None, name, False, make)

    @rule(size=sizes, name=names)
    def get_or_put(self, size, name):
        if name in self.named:
            self.refs.append(
                (self.named[name], self.store.get_or_put(name, lambda: pytest.fail("loaded again")))
            )
        else:
            self.add(size, None, name, False, lambda array: self.store.get_or_put(name, lambda: array))

    @precondition(lambda self: self.refs)
    @rule(size=sizes, pick=picks)
    def nest(self, size, pick):
        number, ref = self.refs[pick % len(self.refs)]
        self.add(size, number, None, False, lambda array: self.store.put((array, ref)))

    @precondition(lambda self: self.refs)
    @rule(pick=picks)
    def get(self, pick):
        number, ref = self.refs[pick % len(self.refs)]
        if number not in self.objects:
            with pytest.raises(pyobjstore.ObjectNotFoundError):
                ref.get()
            return
        (size, child), value = self.objects[number], self.store.get(ref)
        if child:
            value, inner = value
            self.refs.append((child, inner))
        self.values.append(((size, number), value))

    @precondition(lambda self: self.refs)
    @rule(pick=picks)
    def dump(self, pick):
        number, ref = self.refs[pick % len(self.refs)]
        self.pickles.append((number, pickle.dumps(ref)))

    @precondition(lambda self: self.pickles)
    @rule(pick=picks)
    def load(self, pick):
        number, pickled = self.pickles.pop(pick % len(self.pickles))
        self.refs.append((number, pickle.loads(pickled)))

    @precondition(lambda self: self.refs)
    @rule(pick=picks)
    def drop_ref(self, pick):
        del self.refs[pick % len(self.refs)]

    @precondition(lambda self: self.values)
    @rule(pick=picks)
    def scribble_on_a_value_and_drop_it(self, pick):
        self.values.pop(pick % len(self.values))[1][:] = 0

    @precondition(lambda self: self.refs)
    @rule(pick=picks)
    def delete(self, pick):
        number, ref = self.refs[pick % len(self.refs)]
        if self.objects.pop(number, None):
            self.store.delete(ref)
            self.named = {name: kept for name, kept in self.named.items() if kept != number}

    @rule()
    def trim(self):
        self.store.trim()
        assert self.store.stats().warm_bytes == 0

    @invariant()
    def agrees(self):
        alive, pending = set(), [*self.named.values(), *(number for number, _ in self.refs + self.pickles)]
        while pending:
            if (number := pending.pop()) in self.objects and number not in alive:
                alive.add(number)
                pending.append(self.objects[number][1])
        stats = self.store.stats()
        assert (stats.objects, self.store.names()) == (len(alive), sorted(self.named))
        assert stats.used_bytes + stats.warm_bytes <= stats.capacity
        assert all(np.array_equal(value, pattern(*source)) for source, value in self.values)
        self.store.check()

    def teardown(self):
        self.store.destroy()
        self.folder.cleanup()


TestStoreAgainstDictionary = StoreAgainstDictionary.TestCase
TestStoreAgainstDictionary.settings = settings(max_examples=40, stateful_step_count=40)
