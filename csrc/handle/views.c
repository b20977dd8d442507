/* The memory that a value is built on: a bytearray for a copy, or a View for what the core has mapped.
 *
 * The cycle collector does not know a View, so it is closed only when its last reference goes. By then every
 * finalizer that could still have read its memory has run. */
#include "handle.h"

#define ALIGNMENT 64

typedef struct {
    PyObject ob_base;
    /* Without it, each value of a store that nothing else keeps would join that store anew. */
    PyObject *connection;
    pos_view *view;
} View;

static PyTypeObject *view_type;

static View *view_for(PyObject *connection) {
    View *self = (View *)PyType_GenericAlloc(view_type, 0);
    if (self) self->connection = Py_NewRef(connection);
    return self;
}

static PyObject *view_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *connection;
    return PyArg_ParseTuple(args, "O", &connection) ? (PyObject *)view_for(connection) : NULL;
}

static void view_dealloc(View *self) {
    PyThreadState *thread = PyEval_SaveThread();
    pos_view_close(self->view);
    PyEval_RestoreThread(thread);
    Py_DECREF(self->connection);
    PyObject_Free(self);
    Py_DECREF(view_type);
}

static PyObject *view_slot(View *self, void *Py_UNUSED(closure)) { return PyLong_FromVoidPtr(&self->view); }

static PyObject *view_bytes(View *self, PyObject *Py_UNUSED(args)) {
    if (!self->view || !self->view->data) return PyErr_Format(PyExc_ValueError, "this view has no memory");
    return byte_array_on(self->view->data, self->view->size, (PyObject *)self);
}

bool memory_allocate(uint64_t size, frame_memory *memory) {
    PyObject *owner = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size + ALIGNMENT - 1);
    if (!owner) return false;
    char *start = PyByteArray_AsString(owner);
    Py_ssize_t offset = (Py_ssize_t)(-(uintptr_t)start % ALIGNMENT);
    *memory = (frame_memory){owner, start + offset, size, offset};
    return true;
}

bool memory_map(PyObject *connection, pos_store *store, pos_id id, unsigned flags, frame_memory *memory) {
    View *self = view_for(connection);
    if (!self) return false;
    pos_status status;
    CALL_AND_WAIT(status, pos_map(store, id, flags, &self->view));
    PyObject *owner = status ? NULL : view_bytes(self, NULL);
    if (owner) *memory = (frame_memory){owner, self->view->data, self->view->size, 0};
    Py_DECREF(self);
    return owner;
}

static PyMethodDef view_methods[] = {{"bytes", (PyCFunction)view_bytes, METH_NOARGS, NULL}, {0}};
static PyGetSetDef view_properties[] = {{.name = "slot", .get = (getter)view_slot}, {0}};
static PyType_Slot view_slots[] = {
    {Py_tp_new, view_new},
    {Py_tp_dealloc, view_dealloc},
    {Py_tp_methods, view_methods},
    {Py_tp_getset, view_properties},
    {0},
};
static PyType_Spec view_spec = {"pyobjstore._system.handle.View", sizeof(View), 0, Py_TPFLAGS_DEFAULT,
                                view_slots};

int views_init(PyObject *module) {
    view_type = (PyTypeObject *)PyType_FromSpec(&view_spec);
    return view_type ? PyModule_AddType(module, view_type) : -1;
}
