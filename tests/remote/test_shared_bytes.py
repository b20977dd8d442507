"""Bytes that several objects share cross to a machine once, and do not cross back."""

MIB = 1 << 20


def test_borrowers_of_one_home_bring_it_once_even_after_it_was_deleted(origin, far, cable):
    first, second = origin("""
        home = put(data(8 << 20))
        backbone = home.get()
        refs = [put([backbone, data(size, 1)]) for size in (800, 3 << 20)]
        pyobjstore.delete(home)
        send(refs[0]), send(refs[1])
    """)
    assert far("one = receive(message); one.nbytes > 8 << 20", message=first)
    assert far("np.array_equal(one.get()[0], data(8 << 20))")
    assert far(
        """
        two = receive(message)
        backbone, head = two.get()
        np.array_equal(backbone, data(8 << 20)), np.array_equal(head, data(3 << 20, 1)), two.nbytes >> 20
        """,
        message=second,
    ) == (True, True, 11)
    assert 11 * MIB < cable.carried < 11.5 * MIB
    assert far("del one, two, backbone, head; pyobjstore.check(); pyobjstore.stats().used_bytes") < MIB


def test_a_home_that_is_also_fetched_as_an_object_crosses_once(origin, far, cable):
    message = origin("home = put(data(8 << 20)); send(put([home.get(), home]))")
    assert far("array, home = receive(message).get(); np.array_equal(array, home.get())", message=message)
    assert 8 * MIB < cable.carried < 8.5 * MIB


def test_a_checkpoint_that_borrows_from_a_copy_borrows_from_the_original_at_home(origin, far):
    far("home = receive(message)", message=origin("home = put(data(8 << 20)); send(home)"))
    message = far("server = pyobjstore.serve('127.0.0.1'); last = put([home.get(), 7]); send(last)")
    assert origin(
        """
        before, last = pyobjstore.stats().used_bytes, receive(message)
        np.array_equal(last.get()[0], data(8 << 20)), pyobjstore.stats().used_bytes - before < 1 << 20
        """,
        message=message,
    ) == (True, True)
