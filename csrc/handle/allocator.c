/* A handler of array memory for numpy (NEP 49) that takes large blocks from a store.
 *
 * Each array keeps the handler that made it, and the handler keeps the store open. numpy may call these
 * functions with or without the GIL. */
#include "handle.h"

#define NPY_NO_DEPRECATED_API NPY_1_25_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION
#include <numpy/arrayobject.h>
#include <string.h>

#define CAPSULE_NAME "mem_handler" /* numpy's choice */
#define STORED_FROM (1024 * 1024)  /* each takes a mapping, here and in every reader */

typedef struct {
    PyDataMem_Handler handler;
    pos_store *store;
    const PyDataMemAllocator *fallback;
    PyObject *owners; /* of those two */
} store_allocator;

/* The core may wait for its lock, fill gigabytes or spill, and other threads must run meanwhile. */
#define WITHOUT_GIL(call)                                                                                    \
    do {                                                                                                     \
        PyGILState_STATE state_ = PyGILState_Ensure();                                                       \
        PyThreadState *thread_ = PyEval_SaveThread();                                                        \
        call;                                                                                                \
        PyEval_RestoreThread(thread_);                                                                       \
        PyGILState_Release(state_);                                                                          \
    } while (0)

static void *allocate(void *context, size_t size) {
    store_allocator *self = context;
    void *data = NULL;
    if (size >= STORED_FROM) WITHOUT_GIL(data = pos_allocate(self->store, size, false));
    return data ? data : self->fallback->malloc(self->fallback->ctx, size);
}

static void *allocate_zeros(void *context, size_t count, size_t item_size) {
    store_allocator *self = context;
    size_t size;
    bool is_large = !__builtin_mul_overflow(count, item_size, &size) && size >= STORED_FROM;
    void *data = NULL;
    if (is_large) WITHOUT_GIL(data = pos_allocate(self->store, size, true));
    return data ? data : self->fallback->calloc(self->fallback->ctx, count, item_size);
}

/* What is resized once is usually resized again, which ordinary memory does without a copy. */
static void *reallocate(void *context, void *data, size_t size) {
    store_allocator *self = context;
    pos_range range;
    if (!pos_locate(self->store, data, 1, &range))
        return self->fallback->realloc(self->fallback->ctx, data, size);
    if (size == range.home_size) return data;
    void *moved = self->fallback->realloc(self->fallback->ctx, NULL, size ? size : 1);
    if (!moved) return NULL;
    memcpy(moved, data, size < range.home_size ? size : range.home_size);
    WITHOUT_GIL(pos_free(self->store, data));
    return moved;
}

static void release(void *context, void *data, size_t size) {
    store_allocator *self = context;
    if (pos_locate(self->store, data, 1, &(pos_range){0})) WITHOUT_GIL(pos_free(self->store, data));
    else self->fallback->free(self->fallback->ctx, data, size);
}

static void free_allocator(PyObject *capsule) {
    store_allocator *self = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    Py_DECREF(self->owners);
    free(self);
}

static PyObject *new_allocator(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *connection, *former;
    if (!PyArg_ParseTuple(args, "OO", &connection, &former)) return NULL;
    pos_store *store = store_of(connection);
    PyDataMem_Handler *fallback = store ? PyCapsule_GetPointer(former, CAPSULE_NAME) : NULL;
    if (!fallback) return NULL;
    store_allocator *self = malloc(sizeof *self);
    if (!self) return PyErr_NoMemory();
    *self = (store_allocator){{"pyobjstore", 1, {self, allocate, allocate_zeros, reallocate, release}},
                              store,
                              &fallback->allocator,
                              args};
    PyObject *capsule = PyCapsule_New(self, CAPSULE_NAME, free_allocator);
    if (capsule) Py_INCREF(args);
    else free(self);
    return capsule;
}

static PyObject *get_allocator(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyDataMem_GetHandler();
}

static PyObject *set_allocator(PyObject *Py_UNUSED(module), PyObject *allocator) {
    PyObject *former = PyCapsule_GetPointer(allocator, CAPSULE_NAME) ? PyDataMem_SetHandler(allocator) : NULL;
    if (!former) return NULL;
    Py_DECREF(former);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"store_allocator", new_allocator, METH_VARARGS, NULL},
    {"numpy_allocator", get_allocator, METH_NOARGS, NULL},
    {"set_numpy_allocator", set_allocator, METH_O, NULL},
    {0},
};

int allocator_init(PyObject *module) {
    return _import_array() < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
