import time

import pytest

from tests.support import eventually

MIB = 1 << 20


def test_values_of_every_size_arrive_whole_and_are_the_callers_own(origin, far):
    sizes = [0, 1, 16_384, 2 * MIB - 64, 2 * MIB - 63, 4 * MIB - 64, 5 * MIB + 1]
    make = "[data(size + 8, size).view('u1')[:size] for size in sizes]"
    message = origin(f"send([put(array) for array in {make}])", sizes=sizes)
    assert far(
        f"""
        refs = receive(message)
        get(refs[-1])[:] = 0
        all(map(np.array_equal, get(refs), {make}))
        """,
        message=message,
        sizes=sizes,
    )
    far("pyobjstore.check()")


def test_unpickling_and_exists_move_no_data_and_a_fetch_keeps_the_refs_identity(origin, far, cable):
    far("ref, twin = receive(message), receive(message)", message=origin("send(put(data(1 << 19)))"))
    assert far("seen = {ref}; ref.is_remote, ref.nbytes") == (True, (1 << 19) + 64)
    assert cable.carried == 0
    assert far("ref.exists()")
    assert cable.carried < 2000
    assert far("ref.get(); ref.is_remote, ref in seen, ref == twin") == (False, True, True)


def test_nested_refs_and_shared_functions_come_too_and_each_crosses_once(origin, far, cable):
    message = origin("""
        big = put(data(4 << 20))
        offset = data(1 << 20, 1)
        task = pyobjstore.share(lambda array, i: array[i] + offset[i], big)
        send((put({"twice": [big, put([big])]}), task, big, pyobjstore.PackedList(["a", "b"])))
    """)
    assert far(
        """
        outer, task, big, items = receive(message)
        first, second = outer.get()["twice"]
        first == second.get()[0] == big, task(5) == data(4 << 20)[5] + data(1 << 20, 1)[5], list(items)
        """,
        message=message,
    ) == (True, True, ["a", "b"])
    assert 5 * MIB < cable.carried < 5.5 * MIB


def test_many_small_refs_share_requests_and_those_that_are_here_stay_out_of_them(origin, far, cable):
    early, outer = origin("""
        parts = [put(data(4000, seed)) for seed in range(600)]
        mixed = [put(data(20_000)), put([parts[7]]), put("deleted"), *parts]
        outer = put(mixed)
        pyobjstore.delete(mixed[2])
        send(put(parts[:300])), send(outer)
    """)
    far("first = get(receive(m))", m=early)
    carried = cable.carried
    requests = far(
        """
        from unittest import mock
        from pyobjstore.remote import _client
        with mock.patch.object(_client, "ask", wraps=_client.ask) as ask:
            large, nested, deleted, *parts = get(receive(m))
        assert all(np.array_equal(part.get(), data(4000, seed)) for seed, part in enumerate(parts))
        assert np.array_equal(large.get(), data(20_000))
        assert nested.get() == parts[7:8] and not deleted.exists()
        ask.call_count
        """,
        m=outer,
    )
    assert requests <= 8 and cable.carried - carried < 400 * 4000


def test_a_list_of_refs_is_fetched_in_batches(origin, far, cable):
    message = origin("""
        lost = put("deleted")
        refs = [put(data(80, seed)) for seed in range(300)] + [put(data(200_000, seed)) for seed in range(20)]
        message = send((refs, lost, put(data(3 << 20))))
        pyobjstore.delete(lost)
        del refs
        message
    """)
    requests = far(
        """
        from unittest import mock
        from pyobjstore.remote import _client
        refs, lost, large = receive(m)
        twin, local = pyobjstore.Ref.from_token(refs[0].token), put("here")
        with mock.patch.object(_client, "connected", wraps=_client.connected) as connected:
            *values, again, here = get([*refs, twin, local])
        expected = [*(data(80, seed) for seed in range(300)), *(data(200_000, seed) for seed in range(20))]
        assert all(map(np.array_equal, [*values, again], [*expected, expected[0]])) and here == "here"
        del refs, values
        assert np.array_equal(twin.get(), again), "each Ref has a hold of its own"
        assert "gone from the machine" in failure(get, [large, lost]) and not large.is_remote
        connected.call_count
        """,
        m=message,
    )
    assert requests <= 8 and cable.carried < 1.1 * (20 * 200_000 + 3 * MIB)
    eventually(lambda: origin.objects() == 0)


def test_the_objects_inside_those_of_a_list_share_requests_too(origin, far):
    requests = far(
        """
        from unittest import mock
        from pyobjstore.remote import _client
        with mock.patch.object(_client, "ask", wraps=_client.ask) as ask:
            assert [inner.get() for [inner] in get(receive(m))] == list(range(100))
        ask.call_count
        """,
        m=origin("send([put([put(number)]) for number in range(100)])"),
    )
    assert requests <= 4


@pytest.mark.parametrize("screen", ["xterm", "dumb", "pipe"])
def test_a_long_transfer_shows_a_bar_in_a_terminal_alone(origin, far, cable, screen):
    far(
        """
        import pyobjstore.remote
        os.environ.update(TERM="dumb" if screen == "dumb" else "xterm", COLUMNS="100", FORCE_COLOR="1")
        ours, theirs = os.pipe() if screen == "pipe" else os.openpty()
        sys.stderr = open(theirs, "w", encoding="utf-8")
        """,
        screen=screen,
    )
    message = origin("send(put(data(8 << 20)))")
    cable.fail("stall", after=5 * MIB)
    far.start("get(receive(m)); print('end', file=sys.stderr, flush=True)", m=message)
    assert cable.reached.wait(30)
    time.sleep(1.5)
    cable.resume()
    far.result()
    shown = far("shown = b''\nwhile b'end' not in shown: shown += os.read(ours, 1 << 16)\nshown")
    if screen == "xterm":
        assert b"Fetching" in shown and b"/8.0 MiB" in shown
        assert b"\x1b[?25h" in shown, "the cursor is shown again"
    else:
        assert shown.rstrip() == b"end"


def test_a_chain_deeper_than_the_recursion_limit_arrives_and_outlives_its_origin(origin, far):
    message = origin("ref = put('end')\nfor _ in range(300): ref = put([ref])\nsend(ref)")
    far(
        "import pyobjstore.remote; sys.setrecursionlimit(150); value = get(receive(message))", message=message
    )
    origin.kill()
    assert far("while isinstance(value, list): value = value[0].get()\nvalue") == "end"


def test_a_deleted_child_is_stale_here_too(origin, far):
    message = origin("child = put(1); outer = put([child, 2]); pyobjstore.delete(child); send(outer)")
    assert far("child, two = get(receive(message)); two, child.exists()", message=message) == (2, False)


def test_spilled_objects_and_those_of_other_stores_arrive_even_in_a_store_too_small(
    origin, machine, tmp_path
):
    message, spilled = origin(
        """
        small = pyobjstore.Store(capacity="4MiB", spill_dir=folder)
        named = pyobjstore.Store("n" * 64)
        send([small.put(data(8 << 20)), named.put(data(64))]), small.stats().spilled_objects
        """,
        folder=str(tmp_path),
    )
    assert spilled == 1
    cramped = machine(PYOBJSTORE_CAPACITY="4MiB", PYOBJSTORE_SPILL_DIR=tmp_path)
    assert cramped("all(map(np.array_equal, get(receive(m)), [data(8 << 20), data(64)]))", m=message)


@pytest.mark.integration  # 8 GiB of memory or disk
def test_an_object_over_4_gib_arrives(machine):
    origin, far = machine(), machine()
    size = (4 << 30) + 4099
    message = origin(
        """
        pyobjstore.serve("127.0.0.1")
        with pyobjstore.create(size, "u1") as draft:
            draft.array[::4099] = np.arange(len(draft.array[::4099])) % 251
        send(draft.ref)
        """,
        size=size,
    )
    assert far(
        "a = get(receive(m)); len(a), all(a[::4099] == np.arange(len(a[::4099])) % 251)",
        m=message,
    ) == (size, True)


@pytest.mark.parametrize("one_job", [True, False], ids=["one job", "unrelated programs"])
def test_eight_processes_of_a_machine_share_one_transfer(origin, far, cable, one_job):
    messages = origin("ref = put(data(16 << 20)); [send(ref) for _ in range(8)]")
    origin("del ref")
    sums = far("sums_in_processes(messages, one_job)", messages=messages, one_job=one_job)
    assert sums == [far("data(16 << 20).sum()")] * 8
    assert 16 * MIB < cable.carried < 17 * MIB
    eventually(lambda: origin.objects() == far.objects() == 0)


def test_a_stream_of_batches_leaves_nothing_at_either_end(origin, far):
    for seed in range(20):
        message = origin("send(put({'batch': put(data(2 << 20, seed))}))", seed=seed)
        assert origin.objects() == 2
        assert far("get(receive(m))['batch'].get()[-1] == data(2 << 20, seed)[-1]", m=message, seed=seed)
        eventually(lambda: origin.objects() == far.objects() == 0)
    assert far("from pyobjstore import origins; origins.machine_store().stats().objects") <= 18  # of 40


def test_a_copy_is_found_again_while_a_value_uses_it_and_then_freed(origin, far, cable):
    message = origin("ref = put(data(4 << 20)); send(ref)")
    far("first = get(receive(m)); second = get(receive(m))", m=message)
    assert cable.carried < 5 * MIB
    far("del first, second")
    assert far.objects() == 0
    assert far("get(receive(m))[7] == data(4 << 20)[7]")


def test_a_deleted_copy_is_fetched_again_and_the_original_stays(origin, far):
    far("ref = receive(m); pyobjstore.delete(ref)", m=origin("ref = put('kept'); send(ref)"))
    assert far("get(receive(m))") == "kept"


def test_a_ref_passes_through_a_machine_that_never_uses_it(origin, far, machine):
    relayed = far("send(receive(m))", m=origin("send(put('far away'))"))
    assert machine()("get(receive(m))", m=relayed) == "far away"
    assert origin.objects() == far.objects() == 0


def test_a_copy_is_passed_on_by_its_own_machine_if_it_serves_and_else_by_the_origin(origin, far, machine):
    third = machine()
    far("refs = receive(m); get(refs)", m=origin("refs = [put('one'), put('two')]; send(refs)"))
    assert third("get(receive(m))", m=far("send(refs[0])")) == "one"
    message = far("pyobjstore.serve('127.0.0.1'); send(refs[1])")
    origin.kill()
    assert third("get(receive(m))", m=message) == "two"


def test_an_object_that_comes_home_inside_another_is_not_copied_back(origin, far):
    message = origin("ref = put(data(4 << 20)); send(ref)")
    reply = far("pyobjstore.serve('127.0.0.1'); send(put([receive(m)]))", m=message)
    assert far("gc.collect(); pyobjstore.stats().used_bytes") < 5 * MIB
    assert origin("outer = receive(m); outer.get() == [ref]", m=reply)
    assert origin.objects() == 2


def test_forked_workers_fetch_after_their_parent_has_and_threads_share_a_ref(origin, far):
    messages = origin("[send(put(data(2 << 20, seed))) for seed in range(4)]")
    assert far(
        """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor
        refs = list(map(receive, messages))
        with ThreadPoolExecutor(4) as threads:
            found = [array[0] for array in threads.map(get, [refs[0]] * 4)][:1]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(pyobjstore.Ref.exists, refs[1:2])
            found += [array[0] for array in pool.map(get, refs[1:])]
        del refs
        found == [data(8, seed)[0] for seed in range(4)]
        """,
        messages=messages,
    )
    eventually(lambda: origin.objects() == 0)


def test_a_shared_array_is_refused_with_the_remedy(origin, far):
    message = origin("send(pyobjstore.SharedArray(3))")
    assert "a copy of its array" in far("failure(lambda: receive(m).array)", m=message)
