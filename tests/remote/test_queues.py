def test_a_queue_from_another_machine_says_that_it_works_only_there(origin, far):
    message = origin("send(pyobjstore.Queue())")
    assert "from another machine" in far("failure(receive(m).get)", m=message)
