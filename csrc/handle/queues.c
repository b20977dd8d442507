/* The base of Queue. It passes a small message in one visit to the lock, and with the GIL. Everything else,
 * and every wait, is left to pyobjstore/_store/queue.py. */
#include "handle.h"

#include <string.h>
#include <structmember.h>

typedef struct {
    PyObject ob_base;
    Handle *ref; /* set once */
} QueueBase;

static PyObject *get_name;

/* The queue's Ref, if a call may be tried here. Python's side checks any unusual timeout. */
static Handle *usable_ref(QueueBase *self, PyObject *timeout) {
    if (timeout != Py_None) {
        double seconds =
            PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout) ? PyFloat_AsDouble(timeout) : -1;
        if (!(seconds >= 0)) return PyErr_Clear(), NULL;
    }
    Handle *ref = __atomic_load_n(&self->ref, __ATOMIC_ACQUIRE);
    return ref && connection_of(ref) ? ref : NULL;
}

/* Stores a frame that took work to make, so that it need not be made again. */
static PyObject *store_frame(Handle *queue, const frame_parts *frame) {
    Handle *message =
        new_ref(queue->connection, queue->store, frame->sizes[0] + frame->sizes[1] + frame->sizes[2]);
    if (!message) return NULL;
    pos_id id;
    CALL_AND_WAIT(id, pos_put_parts(queue->store, frame->parts, frame->sizes, 3, NULL));
    return own_hold(message, id);
}

static PyObject *queue_put(QueueBase *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const signature expected = {"put", 1, 3, {"value", "block", "timeout"}};
    PyObject *given[] = {NULL, Py_True, Py_None}, *message = NULL;
    if (!sort_arguments(&expected, args, count, keywords, given)) return NULL;
    Handle *queue = usable_ref(self, given[2]);
    if (queue) {
        frame_parts frame;
        bool is_framed = frame_from_value(given[0], &frame) > 0;
        bool is_put =
            is_framed && !pos_try_queue_put_parts(queue->store, queue->id, frame.parts, frame.sizes, 3);
        if (is_framed && !is_put && frame.copy && given[2] == Py_None) message = store_frame(queue, &frame);
        Py_XDECREF(frame.copy);
        if (is_put) Py_RETURN_NONE;
        if (PyErr_Occurred()) return NULL;
    }
    return message ? call_method(self, "_add", "(NOO)", message, given[1], given[2])
                   : call_method(self, "_put", "(OOO)", given[0], given[1], given[2]);
}

/* NULL, with no exception, if there is no message to be had at once. */
static PyObject *take_value(Handle *queue) {
    char bytes[POS_SMALL_MAX];
    uint64_t size = 0;
    if (!pos_try_queue_read(queue->store, queue->id, bytes, &size)) {
        frame_memory frame;
        if (!memory_allocate(size, &frame)) return NULL;
        memcpy(frame.bytes, bytes, size);
        return value_in(&frame, false, Py_None);
    }
    Handle *message = new_ref(queue->connection, queue->store, 0);
    if (!message) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    pos_id id = pos_queue_get(queue->store, queue->id, &size);
    PyEval_RestoreThread(thread);
    message->nbytes = size;
    if (!own_hold(message, id)) return NULL;
    PyObject *value = PyObject_CallMethodObjArgs((PyObject *)message, get_name, NULL);
    Py_DECREF(message);
    return value;
}

static PyObject *queue_get(QueueBase *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const signature expected = {"get", 0, 2, {"block", "timeout"}};
    PyObject *given[] = {Py_True, Py_None};
    if (!sort_arguments(&expected, args, count, keywords, given)) return NULL;
    Handle *queue = usable_ref(self, given[1]);
    PyObject *value = queue ? take_value(queue) : NULL;
    return value || PyErr_Occurred() ? value : call_method(self, "_get", "(OO)", given[0], given[1]);
}

static PyObject *queue_bind(QueueBase *self, PyObject *ref) {
    if (!is_handle(ref)) return PyErr_Format(PyExc_TypeError, "a Ref is needed");
    Handle *none = NULL;
    Py_INCREF(ref);
    if (__atomic_compare_exchange_n(&self->ref, &none, (Handle *)ref, false, __ATOMIC_RELEASE,
                                    __ATOMIC_RELAXED))
        Py_RETURN_NONE;
    Py_DECREF(ref);
    return PyErr_Format(PyExc_TypeError, "this Queue is set up already");
}

static void queue_dealloc(QueueBase *self) {
    Py_XDECREF((PyObject *)self->ref);
    free_instance((PyObject *)self);
}

static PyMethodDef queue_methods[] = {
    {"put", METHOD(queue_put), WITH_KEYWORDS,
     "put($self, value, block=True, timeout=None)\n--\n\n"
     "Appends a copy of `value`. Raises queue.Full if there is no room in time."},
    {"get", METHOD(queue_get), WITH_KEYWORDS,
     "get($self, block=True, timeout=None)\n--\n\n"
     "Takes the oldest value, as the caller's own. Raises queue.Empty if none comes in time."},
    {"_bind", METHOD(queue_bind), METH_O, NULL},
    {0},
};
static PyMemberDef queue_members[] = {{"_ref", T_OBJECT_EX, offsetof(QueueBase, ref), READONLY, NULL}, {0}};
static PyType_Slot queue_slots[] = {
    {Py_tp_dealloc, queue_dealloc},
    {Py_tp_methods, queue_methods},
    {Py_tp_members, queue_members},
    {0},
};
static PyType_Spec queue_spec = {"pyobjstore._system.handle.QueueBase", sizeof(QueueBase), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, queue_slots};

int queues_init(PyObject *module) {
    return (get_name = PyUnicode_InternFromString("get")) && add_type(module, &queue_spec) ? 0 : -1;
}
