/* What the files of the native handle offer each other. They use the core only through its public header. */
#ifndef POS_HANDLE_H
#define POS_HANDLE_H

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED /* free-threaded Python has no limited API */
#define Py_LIMITED_API 0x030A0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "pyobjstore.h"

#ifndef Py_GIL_DISABLED /* the GIL does their work */
#undef Py_BEGIN_CRITICAL_SECTION
#undef Py_END_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

#define METHOD(function) (PyCFunction)(void (*)(void)) function
#define WITH_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)

/* ---- calls.c: calls from Python, and calls into the core ---- */

int calls_init(void);
/* Sorts a method's arguments into `values`, in the order of `names`, which ends with NULL. The first
 * `positional` may come without a keyword, and the first `required` must come. The others keep what they are.
 */
typedef struct {
    const char *function;
    Py_ssize_t required, positional;
    const char *names[5];
} signature;
bool sort_arguments(const signature *expected, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                    PyObject **values);
/* NULL, with no exception, for what cannot name an object. Python's side says why. */
const char *name_in_utf8(PyObject *name);
pos_store *store_of(PyObject *connection);
/* Like Python's own calls that take a C string, which would fill its cache of methods with copies of the
 * name. `format` builds a tuple. */
PyObject *attribute_of(void *object, const char *name);
PyObject *call_method(void *object, const char *name, const char *format, ...);

/* Whether to make a call again that returned `status`. If not, an exception is set. Runs signal handlers. */
bool should_retry(PyObject **stall, int64_t status);

/* Makes a call that may wait, without the GIL. If `result` ends up negative, an exception is set. */
#define CALL_AND_WAIT(result, call)                                                                          \
    do {                                                                                                     \
        PyObject *stall_ = NULL;                                                                             \
        do {                                                                                                 \
            PyThreadState *thread_ = PyEval_SaveThread();                                                    \
            result = call;                                                                                   \
            PyEval_RestoreThread(thread_);                                                                   \
        } while (result < 0 && should_retry(&stall_, result));                                               \
        Py_XDECREF(stall_);                                                                                  \
    } while (0)

/* ---- views.c: Python objects that own a frame's memory ---- */

typedef struct {
    PyObject *owner; /* has the buffer protocol, and keeps the bytes in place */
    char *bytes;     /* a multiple of 64 */
    uint64_t size;
    Py_ssize_t offset; /* of the bytes, in the owner's buffer */
} frame_memory;

int views_init(PyObject *module);
bool memory_allocate(uint64_t size, frame_memory *memory);
bool memory_map(PyObject *connection, pos_store *store, pos_id id, unsigned flags, frame_memory *memory);

/* ---- values.c: arrays and plain values as frames (docs/formats/values.md) ---- */

/* A frame in three parts: its head, the value's own bytes, and what follows them. */
typedef struct {
    char *parts[3];
    uint64_t sizes[3];
    PyObject *copy; /* owns the middle part, unless the value does */
    char head[POS_ARRAY_HEAD_MAX];
} frame_parts;

int values_init(void);
/* Both return 1 if done, 0 if the value is one for the codecs, and -1 with an exception. */
int frame_from_value(PyObject *value, frame_parts *frame);
int value_from_frame(const frame_memory *frame, bool readonly, PyObject **value);
/* An array of bytes on memory that `base` owns. */
PyObject *byte_array_on(void *bytes, uint64_t size, PyObject *base);
/* Where a contiguous buffer lies. False with an exception. */
bool extent_of(PyObject *buffer, void **data, uint64_t *size);
PyObject *pickle_plain(PyObject *module, PyObject *value);

/* ---- allocator.c: numpy arrays that are born in the store ---- */

int allocator_init(PyObject *module);

/* ---- handle.c: the bases of Ref and Store ---- */

typedef struct {
    PyObject ob_base;
    PyObject *connection; /* NULL until the object is found on this machine. Set once, after the rest */
    PyObject *original;   /* the token of the object on another machine, if this one is a copy */
    pos_store *store;
    long long id;
    unsigned long long nbytes;
    bool may_borrow_more; /* nbytes came from the core, which counts only an object's own bytes */
    bool has_hold;
} Handle;

static inline PyObject *connection_of(Handle *self) {
    return __atomic_load_n(&self->connection, __ATOMIC_ACQUIRE);
}

/* A Ref is made before its hold is taken, so that nothing can fail in between. Accepts NULL from store_of. */
Handle *new_ref(PyObject *connection, pos_store *store, uint64_t nbytes);
/* Gives the Ref the hold that a call returned. If that is a failure, it frees the Ref and returns NULL. */
PyObject *own_hold(Handle *ref, pos_id result);
bool learn_whole_size(Handle *self); /* false with an exception */
void release_hold(pos_store *store, pos_id id);
bool is_handle(PyObject *object);
/* Takes over the frame's owner. `ref` leads to the Refs inside the value, and is None if there are none. */
PyObject *value_in(const frame_memory *frame, bool readonly, PyObject *ref);
PyTypeObject *add_type(PyObject *module, PyType_Spec *spec);
void free_instance(PyObject *self);

/* ---- queues.c: the base of Queue ---- */

int queues_init(PyObject *module);

/* ---- pickles.c: a Ref as a pickle ---- */

PyObject *set_pickling(PyObject *module, PyObject *args);
PyObject *reduce_handle(Handle *self, PyObject *protocol);
PyObject *load_handle(PyObject *token);

#endif
