"""Calling a loaded op."""

import contextlib
import threading

import numpy as np
import pytest

import pyobjstore
from pyobjstore import BuildError, InvalidArgumentError, ops
from tests.support import eventually

TYPES = """
typedef struct { int8_t tag; double weight; } item;
typedef const float *readings;
"""
FUNCTIONS = {
    "void scale(float *x, size_t n, float k)": "while (n--) x[n] *= k;",
    "double total(const float *x, size_t n)": "double s = 0; while (n--) s += x[n]; return s;",
    "float first(readings x)": "return *x;",
    "float corner(const float x[][2])": "return x[1][1];",
    "void clear(float *const x)": "*x = 0;",
    "uintptr_t address(const void *x)": "return (uintptr_t)x;",
    "size_t length(const char *text)": "return strlen(text);",
    "double weigh(const item *items)": "return items[1].weight;",
    "int64_t head(const int64_t *x)": "return *x;",
    "int step(void)": "return 5;",
    "int twice(void)": "return 2 * step();",
    "void handshake(volatile int *flags)": "flags[0] = 1;"
    "for (int i = 0; i < 20000 && !flags[1]; i++) usleep(1000); flags[2] = flags[1];",
}


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdint", "string", "unistd"))
    bodies = "\n".join(f"{head} {{ {body} }}" for head, body in FUNCTIONS.items())
    (folder / "op.c").write_text(f"{includes}{TYPES}int counter = 3;\n{bodies}")
    declarations = f"{TYPES}extern int counter;\n#define LIMIT 9\n{';'.join(FUNCTIONS)};"
    ops.load([folder / "op.c"], declarations, cache_dir=folder)
    return ops.load([folder / "op.c"], declarations, cache_dir=folder)  # with its types from the cache


def read_only(array):
    array.flags.writeable = False
    return array


def test_arrays_are_passed_without_a_copy(lib):
    array = np.arange(6, dtype="f4").reshape(2, 3)
    lib.scale(array, array.size, 2)
    assert array.tolist() == [[0, 2, 4], [6, 8, 10]]
    assert lib.address(array[1]) == array[1].ctypes.data
    lib.scale(np.empty(0, "f4"), 0, 2)


def test_const_pointers_take_read_only_data_however_they_are_spelled(lib):
    array = read_only(np.arange(1, 5, dtype="f4"))
    assert (lib.total(array, 4), lib.first(array), lib.corner(array)) == (10, 1, 4)
    with pytest.raises(TypeError, match="read-only"):
        lib.clear(array)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones(4), "float64 data. It needs float32"),
        (np.ones(4, "i4"), "int32"),
        (np.ones(4, np.dtype("f4").newbyteorder()), "It needs float32"),
        (np.ones(8, "f4")[::2], "not C-contiguous"),
        (np.ones((2, 2), "f4").T, "not C-contiguous"),
        (np.ones(17, "u1")[1:].view("f4"), "not aligned"),
        (read_only(np.ones(4, "f4")), "read-only"),
        (np.array([None]), "Python objects"),
        (np.ma.array(np.ones(2, "f4"), mask=[0, 1]), "masked"),
        (np.float32(1), "read-only"),
        ([1.0] * 4, "a list"),
        (12345, "cannot take"),
    ],
)
def test_unfit_data_is_a_type_error(lib, value, message):
    with pytest.raises(TypeError, match=f"argument 1 of scale.*{message}"):
        lib.scale(value, 1, 2)


def test_other_pointer_types(lib):
    assert lib.length(b"four") == lib.length(bytearray(b"four\0")) == 4
    assert lib.address(None) == 0
    assert lib.head(np.array([-7], np.longlong)) == lib.head(lib.ffi.new("int64_t *", -7)) == -7
    fields = [("tag", "i1"), ("weight", "f8")]
    assert lib.weigh(np.array([(1, 2), (3, 4)], np.dtype(fields, align=True))) == 4
    with pytest.raises(TypeError):
        lib.weigh(np.zeros(2, fields))
    with pytest.raises(TypeError, match="uint64"):
        lib.head(np.ones(1, "u8"))


def test_constants_variables_and_names_that_libc_also_has(lib):
    lib.counter += 1
    assert (lib.LIMIT, lib.counter, lib.twice()) == (9, 4, 10)
    with pytest.raises(AttributeError, match="undeclared"):
        lib.undeclared()
    with pytest.raises(TypeError, match="3 arguments"):
        lib.scale()


def test_a_call_releases_the_gil(lib):
    flags = np.zeros(3, np.intc)
    thread = threading.Thread(target=lib.handshake, args=[flags])
    thread.start()
    eventually(lambda: flags[0])
    flags[1] = 1
    thread.join()
    assert flags[2] == 1


def test_refs_go_to_const_pointers_only(lib, store):
    ref = store.put(np.ones(1 << 20, "f4"))
    assert lib.total(ref, 1 << 20) == 1 << 20
    with pytest.raises(TypeError, match="a Ref, which is read-only"):
        lib.scale(ref, 1, 2)
    with pytest.raises(TypeError, match="float64"):
        lib.total(store.put(np.ones(2)), 2)
    with pytest.raises(TypeError, match="a dict"):
        lib.total(store.put({}), 0)


@pytest.mark.integration
def test_cpu_tensors_are_passed_without_a_copy(lib, store):
    torch = pytest.importorskip("torch")
    tensor = torch.nn.Parameter(torch.arange(4.0))
    lib.scale(tensor[1:], 3, 2)
    assert tensor.tolist() == [0, 2, 4, 6]
    assert lib.total(store.put(tensor.detach()), 4) == 12
    half = tensor.bfloat16()
    assert lib.address(half) == half.data_ptr()
    for unfit in (tensor.double(), tensor[::2], half, tensor.to("meta"), tensor.to_sparse()):
        with pytest.raises(TypeError, match="argument 1 of scale"):
            lib.scale(unfit, 1, 2)


def test_mistakes_in_declarations_and_symbols_are_reported_at_load(source):
    with pytest.raises(InvalidArgumentError, match="semicolon"):
        ops.load([source], "int answer(void")
    with pytest.raises(BuildError, match=r'question is declared.*extern "C"'):
        ops.load([source], "int question(void);")
    source.write_text("int nowhere(void); int answer(void) { return nowhere(); }")
    with pytest.raises(BuildError, match=r"(?s)nowhere.*link_flags"):
        ops.load([source], "int answer(void);")


def test_an_op_creates_seals_waits_for_and_gets_objects_itself(source):
    source.write_text("""
        #include <string.h>
        #include <pyobjstore.h>

        /* Waits for an array, and publishes a copy of its frame with every value doubled. */
        int double_it(const char *from, const char *to) {
            pos_store *store = pos_job_store();
            pos_array array;
            pos_view *input, *draft;
            int status = pos_array_get(store, from, 30, &array, &input);
            if (status) return status;
            do status = pos_create(store, input->size, 0, NULL, 0, &draft); while (status == POS_BUSY);
            if (status) return status;
            do status = pos_expose(draft); while (status == POS_BUSY);
            if (status) return status;
            memcpy(draft->data, input->data, input->size);
            pos_array_parse(draft->data, input->size, &array);
            for (size_t i = 0; i < array.shape[0]; i++) ((double *)array.data)[i] *= 2;
            pos_id id;
            do id = pos_seal(draft, &(pos_naming){.name = to}); while (id == POS_BUSY);
            if (id > 0) pos_release(store, id);
            pos_view_close(draft);
            pos_view_close(input);
            return id > 0 ? 0 : (int)id;
        }
    """)
    lib = ops.load([source], "int double_it(const char *, const char *);", ["-Wall", "-Wextra", "-Werror"])
    threading.Timer(0.1, pyobjstore.put, [np.arange(3.0)], {"name": "op/in"}).start()
    assert lib.double_it(b"op/in", b"op/out") == 0
    assert pyobjstore.get("op/out").tolist() == [0, 2, 4]
    pyobjstore.delete("op/in")
    pyobjstore.delete("op/out")
    pyobjstore.check()


def test_an_op_writes_to_a_shared_array_in_place(lib, store):
    shared = pyobjstore.SharedArray(2, "f4", store=store)
    shared[:] = 3
    lib.scale(shared, 2, 2)
    assert store.put(shared).get()[:].tolist() == [6, 6]


def test_a_source_and_declarations_saved_on_windows_work(source):
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    lib = ops.load([source], "\ufeff#define LIMIT 9\r\nint answer(\r\nvoid);\r\n")
    assert (lib.answer(), lib.LIMIT) == (42, 9)


@pytest.mark.parametrize(
    ("preamble", "parameter", "is_const"),
    [
        ("", "float const *x", True),
        ("", "const float x[]", True),
        ("", "float x[const 2]", False),
        ("", "const float (*x)[2]", True),
        ("", "float /* const */ *x // const\n", False),
        ("// a /* in a comment\n#define N \\\n 2 /* over\nlines */\n", "const float *x, ...", True),
        ("typedef const float item;", "item *delta_t", True),
        ("typedef float *pointer;", "const pointer x", False),
        ("typedef float pair[2];", "const pair x", True),
        ("typedef const float pair[2]; typedef pair point;", "point *x", True),
        ("typedef ... opaque; struct partial { ...; }; enum mark { HASH = '#' };", "const void *x", True),
    ],
)
def test_only_pointers_to_const_take_read_only_data(source, preamble, parameter, is_const):
    source.write_text("float first_t(const float *x) { return *x; }")
    first = ops.load([source], f"{preamble} float first_t({parameter});").first_t
    array = np.full(2, 7, "f4")
    assert first(array) == 7
    with contextlib.nullcontext() if is_const else pytest.raises(TypeError, match="read-only"):
        assert first(read_only(array)) == 7
