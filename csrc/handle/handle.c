/* The bases of Ref and Store, with their put and get. pyobjstore/_system/handle.pyi describes the module.
 *
 * Two things need C. A small put or get is far quicker than the interpreter. And Python runs signal handlers
 * between any two of its own steps, so Ctrl-C could come between taking a hold and owning it, or in the
 * middle of a finalizer. Here no Python code runs in either place.
 *
 * Each call into the core is first tried with the GIL, in a form that never waits and copies little. If that
 * fails, for whatever reason, the ordinary call is made without the GIL. */
#include "handle.h"

#include <string.h>
#include <structmember.h>

/* What set_ref_type was given. */
static PyTypeObject *ref_type;
static PyObject *decode_frame;

/* ---- Handle, the base of Ref ---- */

static PyTypeObject *handle_type;

Handle *new_ref(PyObject *connection, pos_store *store, uint64_t nbytes) {
    Handle *ref = store ? (Handle *)PyType_GenericAlloc(ref_type, 0) : NULL;
    if (!ref) return NULL;
    ref->connection = Py_NewRef(connection);
    ref->store = store;
    ref->nbytes = nbytes;
    return ref;
}

PyObject *own_hold(Handle *ref, pos_id result) {
    ref->id = result;
    if (!(ref->has_hold = result > 0)) Py_CLEAR(ref);
    return (PyObject *)ref;
}

static PyObject *handle_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *keywords) {
    if (PyTuple_Size(args) == 1 && !keywords) return load_handle(PyTuple_GetItem(args, 0));
    return PyErr_Format(PyExc_TypeError, "a Ref comes from put, find or Ref.from_token");
}

void release_hold(pos_store *store, pos_id id) {
    if (pos_try_release(store, id) == POS_OK) return;
    PyThreadState *thread = PyEval_SaveThread();
    pos_release(store, id);
    PyEval_RestoreThread(thread);
}

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static void handle_dealloc(Handle *self) {
    if (self->has_hold) release_hold(self->store, self->id);
    Py_XDECREF(self->connection);
    Py_XDECREF(self->original);
    free_instance((PyObject *)self);
}

static PyObject *handle_take(Handle *self, PyObject *args) {
    if (!self->store || self->has_hold) return PyErr_Format(PyExc_ValueError, "this Ref cannot take a hold");
    PyObject *function = PyTuple_GetItem(args, 0);
    PyObject *rest = function ? PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = rest ? PyObject_Call(function, rest, NULL) : NULL;
    Py_XDECREF(rest);
    if (result) self->has_hold = (self->id = PyLong_AsLongLong(result)) > 0;
    return result;
}

bool is_handle(PyObject *object) { return PyObject_TypeCheck(object, handle_type); }

static PyObject *handle_take_from(Handle *self, PyObject *argument) {
    if (!is_handle(argument)) return PyErr_Format(PyExc_TypeError, "a Ref is needed");
    Handle *giver = (Handle *)argument;
    Py_BEGIN_CRITICAL_SECTION(self);
    if (!self->connection && giver->connection) {
        self->store = giver->store;
        self->id = giver->id;
        self->has_hold = __atomic_exchange_n(&giver->has_hold, false, __ATOMIC_RELAXED);
        __atomic_store_n(&self->connection, Py_NewRef(giver->connection), __ATOMIC_RELEASE);
    }
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

/* Lets the Ref look for its object, or fetch it, if it has not yet. */
static bool resolve(Handle *self) {
    if (connection_of(self)) return true;
    Py_XDECREF(call_method(self, "_resolve", "()"));
    return !PyErr_Occurred();
}

PyObject *value_in(const frame_memory *frame, bool readonly, PyObject *ref) {
    PyObject *value = NULL;
    if (!value_from_frame(frame, readonly, &value))
        value = PyObject_CallFunction(decode_frame, "OnKOO", frame->owner, frame->offset,
                                      (unsigned long long)frame->size, readonly ? Py_True : Py_False, ref);
    Py_DECREF(frame->owner);
    return value;
}

static pos_status unless_unreadable(pos_status status) {
    return status == POS_BUSY || status == POS_NOTICE ? status : POS_OK;
}

bool learn_whole_size(Handle *self) {
    if (!self->may_borrow_more || !connection_of(self) || self->id & POS_BYTES) return true;
    struct {
        char start[8];
        uint64_t whole_size;
    } head = {0}; /* of a list of pieces (docs/formats/values.md) */
    pos_status status = pos_try_read_into(self->store, self->id, &head, sizeof head);
    if (status)
        CALL_AND_WAIT(status, unless_unreadable(pos_read_into(self->store, self->id, &head, sizeof head)));
    if (status) return false;
    if (!memcmp(head.start, "PO\2\3", 4) && head.whole_size > POS_COPY_MAX) self->nbytes = head.whole_size;
    self->may_borrow_more = false;
    return true;
}

static PyObject *handle_get_nbytes(Handle *self, void *Py_UNUSED(closure)) {
    return learn_whole_size(self) ? PyLong_FromUnsignedLongLong(self->nbytes) : NULL;
}

static int handle_set_nbytes(Handle *self, PyObject *value, void *Py_UNUSED(closure)) {
    uint64_t nbytes = value ? PyLong_AsUnsignedLongLong(value) : 0;
    if (PyErr_Occurred()) return -1;
    self->nbytes = nbytes;
    self->may_borrow_more = true;
    return 0;
}

static bool copy_frame(Handle *self, uint64_t size, frame_memory *frame) {
    if (!memory_allocate(size, frame)) return false;
    pos_status status = pos_try_read_into(self->store, self->id, frame->bytes, frame->size);
    if (status) CALL_AND_WAIT(status, pos_read_into(self->store, self->id, frame->bytes, frame->size));
    if (status) Py_DECREF(frame->owner);
    return !status;
}

static PyObject *get_value(Handle *self, PyObject *readonly) {
    frame_memory frame;
    int is_readonly = PyObject_IsTrue(readonly);
    if (is_readonly < 0 || !resolve(self)) return NULL;
    /* The whole size of an object that borrows is above this limit, and mapping finds its own size. */
    uint64_t size = self->nbytes;
    bool found = size <= POS_COPY_MAX ? copy_frame(self, size, &frame)
                                      : memory_map(self->connection, self->store, self->id, 0, &frame);
    return found ? value_in(&frame, is_readonly, (PyObject *)self) : NULL;
}

static PyObject *handle_get(Handle *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const signature expected = {"get", 0, 0, {"readonly", "shared", "device"}};
    PyObject *given[] = {Py_False, Py_False, Py_None};
    if (!sort_arguments(&expected, args, count, keywords, given)) return NULL;
    if (given[1] == Py_False && given[2] == Py_None) return get_value(self, given[0]);
    return call_method(self, "_get_elsewhere", "(OOO)", given[0], given[1], given[2]);
}

static PyObject *handle_stored(Handle *self, PyObject *args, PyObject *keywords) {
    int shared = false;
    frame_memory frame;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$p:_stored", (char *[]){"shared", NULL}, &shared) ||
        !resolve(self) ||
        !memory_map(self->connection, self->store, self->id, shared ? POS_MAP_SHARED : 0, &frame))
        return NULL;
    PyObject *memory = PyMemoryView_FromObject(frame.owner);
    Py_DECREF(frame.owner);
    return memory;
}

static PyObject *handle_ticket(Handle *self, PyObject *argument) {
    uint32_t pipe = (uint32_t)PyLong_AsUnsignedLongMask(argument);
    if (PyErr_Occurred() || !resolve(self)) return NULL;
    pos_id ticket = pipe ? POS_SLOW : pos_try_ticket(self->store, self->id);
    if (ticket < 0) CALL_AND_WAIT(ticket, pos_ticket_for_pipe(self->store, self->id, pipe));
    return ticket < 0 ? NULL : PyLong_FromLongLong(ticket);
}

static PyMethodDef handle_methods[] = {
    {"get", METHOD(handle_get), WITH_KEYWORDS,
     "get($self, *, readonly=False, shared=False, device=None)\n--\n\n"
     "The value, as the caller's own. With `shared`, a mutable array on the store's own pages."},
    {"_stored", METHOD(handle_stored), METH_VARARGS | METH_KEYWORDS, NULL},
    {"__reduce__", METHOD(reduce_handle), METH_NOARGS, NULL},
    {"__reduce_ex__", METHOD(reduce_handle), METH_O, NULL},
    {"_take", METHOD(handle_take), METH_VARARGS, NULL},
    {"_take_from", METHOD(handle_take_from), METH_O, NULL},
    {"_ticket", METHOD(handle_ticket), METH_O, NULL},
    {0},
};
static PyMemberDef handle_members[] = {
    {"_known_nbytes", T_ULONGLONG, offsetof(Handle, nbytes), 0, NULL},
    {"_connection", T_OBJECT, offsetof(Handle, connection), READONLY, NULL},
    {"_original", T_OBJECT, offsetof(Handle, original), 0, NULL},
    {"_id", T_LONGLONG, offsetof(Handle, id), READONLY, NULL},
    {0},
};
static PyGetSetDef handle_properties[] = {
    {"nbytes", (getter)handle_get_nbytes, (setter)handle_set_nbytes,
     "The size of the object, with the bytes that it shares with others.", NULL},
    {0},
};
static PyType_Slot handle_slots[] = {
    {Py_tp_getset, handle_properties}, {Py_tp_new, handle_new},         {Py_tp_dealloc, handle_dealloc},
    {Py_tp_methods, handle_methods},   {Py_tp_members, handle_members}, {0},
};
static PyType_Spec handle_spec = {"pyobjstore._system.handle.Handle", sizeof(Handle), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, handle_slots};

/* ---- StoreBase, the base of Store ---- */

typedef struct {
    PyObject ob_base;
    PyObject *connection; /* NULL while the Store is closed, or has yet to be opened */
    pos_store *store;
} StoreBase;

/* A new reference, since another thread may close the Store at any time. NULL if there is no connection. */
static PyObject *present_connection(StoreBase *self, pos_store **store) {
    PyObject *connection;
    Py_BEGIN_CRITICAL_SECTION(self);
    connection = Py_XNewRef(self->connection);
    *store = self->store;
    Py_END_CRITICAL_SECTION();
    return connection;
}

static PyObject *open_connection(StoreBase *self, pos_store **store) {
    PyObject *connection = present_connection(self, store);
    if (connection) return connection;
    connection = call_method(self, "_open", "()");
    if (connection && !(*store = store_of(connection))) Py_CLEAR(connection);
    return connection;
}

static PyObject *store_get_connection(StoreBase *self, void *Py_UNUSED(closure)) {
    PyObject *connection = present_connection(self, &(pos_store *){NULL});
    return connection ? connection : Py_NewRef(Py_None);
}

static int store_set_connection(StoreBase *self, PyObject *connection, void *Py_UNUSED(closure)) {
    pos_store *store = NULL;
    if (connection && connection != Py_None && !(store = store_of(connection))) return -1;
    PyObject *former;
    Py_BEGIN_CRITICAL_SECTION(self);
    former = self->connection;
    self->connection = store ? Py_NewRef(connection) : NULL;
    self->store = store;
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(former);
    return 0;
}

static void store_dealloc(StoreBase *self) {
    Py_XDECREF(self->connection);
    free_instance((PyObject *)self);
}

static PyObject *put_frame(StoreBase *self, const frame_parts *frame, PyObject *name,
                           const pos_naming *naming) {
    uint64_t size = frame->sizes[0] + frame->sizes[1] + frame->sizes[2];
    if (naming && !naming->replace && size > POS_SMALL_MAX) {
        Py_XDECREF(call_method(self, "_refuse_taken", "(O)", name));
        if (PyErr_Occurred()) return NULL;
    }
    pos_store *store;
    PyObject *connection = open_connection(self, &store);
    Handle *ref = connection ? new_ref(connection, store, size) : NULL;
    Py_XDECREF(connection);
    if (!ref) return NULL;
    size_t count = frame->sizes[2] ? 3 : 2;
    pos_id id = pos_try_put_parts(store, frame->parts, frame->sizes, count, naming);
    if (id < 0) CALL_AND_WAIT(id, pos_put_parts(store, frame->parts, frame->sizes, count, naming));
    return own_hold(ref, id);
}

/* 1 if the buffer lies in the store, 0 if not, and -1 with an exception. */
static int locate(StoreBase *self, const void *data, uint64_t size, pos_range *range) {
    pos_store *store;
    PyObject *connection = open_connection(self, &store);
    if (!connection) return -1;
    int found = pos_locate(store, data, size, range);
    Py_DECREF(connection);
    return found;
}

static int may_borrow(StoreBase *self, const void *data, uint64_t size) {
    pos_store *store;
    PyObject *connection = open_connection(self, &store);
    if (!connection) return -1;
    PyThreadState *thread = PyEval_SaveThread();
    int allowed = pos_may_borrow(store, data, size);
    PyEval_RestoreThread(thread);
    Py_DECREF(connection);
    return allowed;
}

static PyObject *store_locate(StoreBase *self, PyObject *buffer) {
    void *data;
    uint64_t size;
    pos_range range;
    int found = extent_of(buffer, &data, &size) ? locate(self, data, size, &range) : -1;
    if (found <= 0) return found ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("LKK", (long long)range.home, (unsigned long long)range.home_size,
                         (unsigned long long)range.offset);
}

static PyObject *store_may_borrow(StoreBase *self, PyObject *buffer) {
    void *data;
    uint64_t size;
    int allowed = extent_of(buffer, &data, &size) ? may_borrow(self, data, size) : -1;
    return allowed < 0 ? NULL : PyBool_FromLong(allowed);
}

/* Like frame_from_value. The codecs decide about borrowing; this spares them what they would surely copy. */
static int is_to_be_copied(StoreBase *self, const frame_parts *frame) {
    pos_range range;
    uint64_t size = frame->sizes[1];
    int outcome = size > POS_COPY_MAX ? locate(self, frame->parts[1], size, &range) : 0;
    if (outcome > 0) outcome = size >= range.home_size / 2 ? may_borrow(self, frame->parts[1], size) : 0;
    return outcome < 0 ? -1 : !outcome;
}

static PyObject *put(StoreBase *self, PyObject *value, PyObject *name, bool replace, uint64_t version) {
    pos_naming naming = {name == Py_None ? NULL : name_in_utf8(name), replace, version};
    if (naming.name || (name == Py_None && !replace)) {
        frame_parts frame;
        int outcome = frame_from_value(value, &frame);
        if (outcome > 0) outcome = is_to_be_copied(self, &frame);
        PyObject *ref = outcome > 0 ? put_frame(self, &frame, name, naming.name ? &naming : NULL) : NULL;
        Py_XDECREF(frame.copy);
        if (outcome) return ref;
    }
    return call_method(self, "_put_with_codecs", "(OOOK)", value, name, replace ? Py_True : Py_False,
                       (unsigned long long)version);
}

static PyObject *store_put(StoreBase *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const signature expected = {"put", 1, 3, {"value", "name", "replace", "version"}};
    PyObject *given[] = {NULL, Py_None, Py_False, Py_None};
    if (!sort_arguments(&expected, args, count, keywords, given)) return NULL;
    uint64_t version = 0;
    if (given[3] != Py_None) {
        PyObject *number = call_method(self, "_number_of_version", "(OO)", given[3], given[1]);
        if (!number) return NULL;
        version = PyLong_AsUnsignedLongLongMask(number);
        Py_DECREF(number);
    }
    int replace = PyObject_IsTrue(given[2]);
    return replace < 0 ? NULL : put(self, given[0], given[1], replace, version);
}

static PyObject *store_put_version(StoreBase *self, PyObject *args) {
    PyObject *value, *name;
    unsigned long long version;
    return PyArg_ParseTuple(args, "OOK", &value, &name, &version) ? put(self, value, name, true, version)
                                                                  : NULL;
}

/* Copies a small object in one visit to the lock. If it does not, there may be no exception: then Store looks
 * again, and waits if it must. */
static bool copy_named_frame(pos_store *store, PyObject *name, frame_memory *frame) {
    char bytes[POS_SMALL_MAX];
    uint64_t size;
    const char *text = name_in_utf8(name);
    if (!text || pos_try_read_named(store, text, bytes, &size) || !memory_allocate(size, frame)) return false;
    return memcpy(frame->bytes, bytes, size);
}

static PyObject *store_get(StoreBase *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const signature expected = {"get", 1, 4, {"key", "timeout", "readonly", "device"}};
    PyObject *given[] = {NULL, NULL, Py_False, Py_None};
    if (!sort_arguments(&expected, args, count, keywords, given)) return NULL;
    PyObject *key = given[0], *timeout = given[1], *readonly = given[2], *device = given[3];
    pos_store *store;
    PyObject *connection = device == Py_None ? present_connection(self, &store) : NULL;
    if (connection) {
        frame_memory frame;
        bool is_ref = PyObject_TypeCheck(key, ref_type);
        bool is_copied =
            !is_ref && PyBool_Check(readonly) && PyUnicode_Check(key) && copy_named_frame(store, key, &frame);
        Py_DECREF(connection);
        if (is_ref) return get_value((Handle *)key, readonly);
        if (is_copied) return value_in(&frame, readonly == Py_True, Py_None);
        if (PyErr_Occurred()) return NULL;
    }
    return call_method(self, "_find_and_get", "(ONOO)", key,
                       timeout ? Py_NewRef(timeout) : PyLong_FromLong(0), readonly, device);
}

static PyMethodDef store_methods[] = {
    {"put", METHOD(store_put), WITH_KEYWORDS,
     "put($self, value, name=None, replace=False, *, version=None)\n--\n\n"
     "Stores a copy of `value`. A named object lives until it is deleted; get_or_put compares its "
     "`version`."},
    {"get", METHOD(store_get), WITH_KEYWORDS,
     "get($self, key, timeout=0, readonly=False, device=None)\n--\n\n"
     "The value of a Ref or name, as the caller's own; a list for a list.\n\n"
     "`timeout` is how long to wait for names, in all: 0 fails at once and None waits for ever.\n"
     "With `device`, such as \"cuda\", torch tensors arrive there, and so does a bare array, as a tensor."},
    {"_locate", METHOD(store_locate), METH_O, NULL},
    {"_may_borrow", METHOD(store_may_borrow), METH_O, NULL},
    {"_put_version", METHOD(store_put_version), METH_VARARGS, NULL},
    {0},
};
static PyGetSetDef store_properties[] = {
    {.name = "_connection", .get = (getter)store_get_connection, .set = (setter)store_set_connection},
    {0},
};
static PyType_Slot store_slots[] = {
    {Py_tp_dealloc, store_dealloc},
    {Py_tp_methods, store_methods},
    {Py_tp_getset, store_properties},
    {0},
};
static PyType_Spec store_spec = {"pyobjstore._system.handle.StoreBase", sizeof(StoreBase), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, store_slots};

/* ---- The module ---- */

static PyObject *set_ref_type(PyObject *Py_UNUSED(module), PyObject *args) {
    PyTypeObject *type;
    PyObject *decode;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &type, &decode)) return NULL;
    if (!PyType_IsSubtype(type, handle_type)) return PyErr_Format(PyExc_TypeError, "a Handle type is needed");
    ref_type = (PyTypeObject *)Py_NewRef((PyObject *)type);
    decode_frame = Py_NewRef(decode);
    Py_RETURN_NONE;
}

static PyObject *empty_ref(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *connection;
    long long id;
    unsigned long long nbytes;
    if (!PyArg_ParseTuple(args, "OLK", &connection, &id, &nbytes)) return NULL;
    Handle *ref = connection == Py_None ? (Handle *)PyType_GenericAlloc(ref_type, 0)
                                        : new_ref(connection, store_of(connection), nbytes);
    if (!ref) return NULL;
    ref->id = id;
    ref->nbytes = nbytes;
    return (PyObject *)ref;
}

static PyObject *redeem(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "redeem() takes 4 arguments");
    pos_id id = PyLong_AsLongLong(args[1]), ticket = PyLong_AsLongLong(args[3]);
    uint64_t nbytes = PyLong_AsUnsignedLongLongMask(args[2]);
    Handle *ref = PyErr_Occurred() ? NULL : new_ref(args[0], store_of(args[0]), nbytes);
    if (!ref) return NULL;
    pos_id result = pos_try_redeem(ref->store, id, ticket);
    if (result < 0) CALL_AND_WAIT(result, pos_redeem(ref->store, id, ticket));
    return own_hold(ref, result);
}

static pos_id zero_if_missing(pos_id result) { return result == POS_NOT_FOUND ? 0 : result; }

static PyObject *id_named(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    const char *name = count == 2 ? name_in_utf8(args[1]) : NULL;
    if (!name) return PyErr_Format(PyExc_TypeError, "id_named() takes a connection and a name");
    pos_store *store = store_of(args[0]);
    if (!store) return NULL;
    uint64_t size;
    pos_id id = zero_if_missing(pos_try_find(store, name, &size));
    if (id < 0) CALL_AND_WAIT(id, zero_if_missing(pos_find(store, name, 0, &size)));
    if (id > 0) release_hold(store, id);
    return id < 0 ? NULL : PyLong_FromLongLong(id);
}

static PyMethodDef functions[] = {
    {"set_ref_type", set_ref_type, METH_VARARGS, NULL},
    {"set_pickling", set_pickling, METH_VARARGS, NULL},
    {"empty_ref", empty_ref, METH_VARARGS, NULL},
    {"redeem", METHOD(redeem), METH_FASTCALL, NULL},
    {"id_named", METHOD(id_named), METH_FASTCALL, NULL},
    {"pickle_plain", pickle_plain, METH_O, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pyobjstore._system.handle", .m_size = -1,
                                 .m_methods = functions};

PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && !PyModule_AddType(module, type) ? type : NULL;
}

PyMODINIT_FUNC PyInit_handle(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (calls_init() || values_init() || views_init(module) || queues_init(module) ||
                   allocator_init(module) || PyModule_AddIntConstant(module, "BORROW_MIN", POS_BORROW_MIN) ||
                   PyModule_AddIntConstant(module, "COPY_MAX", POS_COPY_MAX) ||
                   !(handle_type = add_type(module, &handle_spec)) || !add_type(module, &store_spec)))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
