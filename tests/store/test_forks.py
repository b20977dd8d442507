import pytest

from tests.support import run_script

# `child` runs in a forked process once `parent` has returned.
PRELUDE = """
        import os, sys, threading, time, traceback, numpy as np, pyobjstore
        SIZE = 1 << 19

        def fork(child, parent=lambda: None):
            wait, go = os.pipe()
            if not (pid := os.fork()):
                try:
                    os.read(wait, 1)
                    child()
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            parent()
            os.write(go, b"!")
            assert os.waitpid(pid, 0)[1] == 0
            os.close(wait), os.close(go)

        def churn():
            time.sleep(0.15)
            others = [pyobjstore.put(np.zeros(SIZE)) for _ in range(3)]
            del others
            pyobjstore.trim()
"""


def run(code):
    return run_script(PRELUDE + code)


def test_a_child_keeps_what_it_inherited_whatever_the_parent_frees():
    run("""
        kept = {"ref": pyobjstore.put(np.full(SIZE, 1)), "array": pyobjstore.put(np.full(SIZE, 2)).get()}
        def child():
            assert (kept["ref"].get() == 1).all() and (kept["array"] == 2).all()
        fork(child, lambda: (kept.clear(), churn()))
        assert pyobjstore.stats().used_bytes == 0
    """)


def test_a_childs_drops_and_exit_take_nothing_from_the_parent():
    run("""
        kept = [pyobjstore.put(np.full(SIZE, 1)), pyobjstore.put(np.full(SIZE, 2)).get()]
        fork(kept.clear)
        if not os.fork():
            sys.exit()
        os.wait()
        churn()
        assert (kept[0].get() == 1).all() and (kept[1] == 2).all()
    """)


@pytest.mark.parametrize("size", [10, 1 << 19])
def test_a_child_can_neither_write_to_nor_seal_an_open_draft(size):
    run(f"""
        with pyobjstore.create({size}) as draft:
            draft.array[:] = 1
            def child():
                draft.array[:] = 2
                try:
                    draft.seal()
                except pyobjstore.Error as error:
                    assert "forked" in str(error)
                else:
                    raise AssertionError("sealed")
            fork(child)
        assert (draft.ref.get() == 1).all()
    """)


def test_forks_while_other_threads_are_inside_the_store():
    run("""
        ref, running = pyobjstore.put(np.full(SIZE, 1)), True
        def work(value):
            while running:
                pyobjstore.put(value).get()
        threads = [threading.Thread(target=work, args=(v,)) for v in (np.zeros(10), np.zeros(SIZE), {"a": 1})]
        for thread in threads:
            thread.start()
        def child():
            assert (ref.get() == 1).all() and pyobjstore.put({"b": 2}).get() == {"b": 2}
            pyobjstore.check()
        for _ in range(40):
            fork(child)
        running = False
        for thread in threads:
            thread.join()
        assert pyobjstore.stats().objects == 1
    """)


def test_a_child_does_not_keep_another_threads_unfinished_put():
    run("""
        array, running = np.zeros(SIZE * 4), True
        def work():
            while running:
                pyobjstore.put(array)
        thread = threading.Thread(target=work)
        thread.start()
        wait, go = os.pipe()
        for _ in range(10):
            time.sleep(0.01)
            if not os.fork():
                os.close(go), os.read(wait, 1), os._exit(0)
        running = False
        thread.join()
        assert {info.state for info in pyobjstore.job_store().objects()} <= {"memory"}
    """)


def test_a_child_that_closes_every_descriptor_is_still_alive_and_can_go_on():
    run("""
        kept = [pyobjstore.put(np.full(SIZE, 1)), pyobjstore.put(np.full(SIZE, 2)).get()]
        if not (pid := os.fork()):
            os.closerange(3, 20000)
            files = [open(os.devnull) for _ in range(10)]
            pyobjstore.put(0, "closed")
            pyobjstore.get("churned", timeout=30)
            same = (kept[0].get() == 1).all() and (kept[1] == 2).all()
            os._exit(0 if same and (pyobjstore.put(np.full(SIZE * 4, 3)).get() == 3).all() else 1)
        kept.clear()
        pyobjstore.get("closed", timeout=30)
        churn()
        pyobjstore.put(0, "churned")
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_a_job_in_which_nobody_has_a_descriptor_left_still_works():
    run("""
        ref = pyobjstore.put(np.full(SIZE, 1))
        os.closerange(3, 20000)
        with pyobjstore.create(SIZE) as draft:
            draft.array[:] = 2
        def child():
            assert (ref.get() == 1).all() and (draft.ref.get() == 2).all()
            child.leaked = pyobjstore.put(np.zeros(SIZE))
        fork(child)
        assert pyobjstore.stats().objects == 2
        pyobjstore.check()
    """)


def test_a_fork_with_no_descriptor_to_spare_is_safe_and_leaks_nothing():
    run("""
        import resource
        kept = [pyobjstore.put(np.full(SIZE, 2)).get()]
        wait, go = os.pipe()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 256))
        pid = os.fork()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        if not pid:
            os.read(wait, 1)
            os._exit(0 if (kept[0] == 2).all() else 1)
        kept.clear()
        churn()
        os.write(go, b"!")
        assert os.waitpid(pid, 0)[1] == 0
        assert pyobjstore.stats().used_bytes == 0
    """)
