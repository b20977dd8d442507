/* A Ref as a pickle, which is the call Ref(token), and back.
 *
 * pyobjstore/_discovery/token.py defines tokens, and Ref makes and loads every kind. Done here is only the
 * usual one, which names no other machine. Those of one store differ in three numbers alone. */
#include "handle.h"

#include <string.h>

/* A token starts with these bytes, in base64. Numbers are little-endian, as on every supported machine. */
typedef struct __attribute__((packed)) {
    uint8_t version, store_id[12];
    int64_t id;
    uint64_t nbytes;
    int64_t ticket;
    uint8_t whereabouts[11];
} token_fields;

#define TOKEN_VERSION 1
#define FIELDS_LENGTH (sizeof(token_fields) / 3 * 4)

static const char HEX_DIGITS[] = "0123456789abcdef";
static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
static uint32_t digit_values[256]; /* all ones for other characters */

/* What set_pickling was given. */
static PyObject *carriers, *serving_flag, *blank_token, *already_open, *load_any;
static PyObject *module_key, *address_name;

static bool read_fields(const char *text, token_fields *fields) {
    const uint8_t *from = (const uint8_t *)text;
    uint32_t all_bits = 0;
    for (uint8_t *to = (uint8_t *)fields; to < (uint8_t *)(fields + 1); from += 4) {
        uint32_t bits = digit_values[from[0]] << 18 | digit_values[from[1]] << 12 |
                        digit_values[from[2]] << 6 | digit_values[from[3]];
        *to++ = (uint8_t)(bits >> 16);
        *to++ = (uint8_t)(bits >> 8);
        *to++ = (uint8_t)bits;
        all_bits |= bits;
    }
    return !(all_bits >> 24) && fields->version == TOKEN_VERSION;
}

static void write_fields(const token_fields *fields, char *to) {
    for (const uint8_t *from = (const uint8_t *)fields; from < (const uint8_t *)(fields + 1); from += 3) {
        uint32_t bits = (uint32_t)(from[0] << 16 | from[1] << 8 | from[2]);
        *to++ = DIGITS[bits >> 18];
        *to++ = DIGITS[bits >> 12 & 63];
        *to++ = DIGITS[bits >> 6 & 63];
        *to++ = DIGITS[bits & 63];
    }
}

/* False, with no exception, for anything but a usual token. */
static bool parse(PyObject *token, token_fields *fields) {
    Py_ssize_t length;
    const char *text = PyUnicode_AsUTF8AndSize(token, &length);
    if (!text) PyErr_Clear();
    return text && (size_t)length >= FIELDS_LENGTH && !strpbrk(text + FIELDS_LENGTH, " |") &&
           read_fields(text, fields);
}

static bool may_be_served(void) {
    pos_store *job = pos_job_store();
    pos_id flag = job ? pos_try_find(job, PyBytes_AsString(serving_flag), &(uint64_t){0}) : POS_SLOW;
    if (flag > 0) release_hold(job, flag);
    return flag != POS_NOT_FOUND;
}

/* NULL, perhaps with no exception, unless the token is a usual one and its ticket can be had at once. */
static PyObject *usual_token(Handle *self) {
    if (!connection_of(self) || self->original || may_be_served() || !learn_whole_size(self)) return NULL;
    PyObject *address = PyObject_GetAttr(self->connection, address_name);
    PyObject *blank = address ? PyObject_CallFunctionObjArgs(blank_token, address, NULL) : NULL,
             *token = NULL;
    size_t name_length = blank ? (size_t)PyBytes_Size(blank) - sizeof(token_fields) : SIZE_MAX;
    pos_id ticket = name_length <= POS_NAME_MAX ? pos_try_ticket(self->store, self->id) : 0;
    if (ticket > 0) {
        const token_fields *shared = (const token_fields *)PyBytes_AsString(blank);
        token_fields fields = *shared;
        fields.id = self->id;
        fields.nbytes = self->nbytes;
        fields.ticket = ticket;
        char text[FIELDS_LENGTH + POS_NAME_MAX];
        write_fields(&fields, text);
        memcpy(text + FIELDS_LENGTH, shared + 1, name_length);
        token = PyUnicode_FromStringAndSize(text, (Py_ssize_t)(FIELDS_LENGTH + name_length));
    }
    Py_XDECREF(address);
    Py_XDECREF(blank);
    return token;
}

/* None, unless the module that called the pickler has a carrier, and that has a reduction of its own. */
static PyObject *ask_carrier(Handle *self) {
    PyObject *globals = PyEval_GetGlobals();
    PyObject *module = globals ? PyDict_GetItem(globals, module_key) : NULL;
    PyObject *carrier = module ? PyDict_GetItem(carriers, module) : NULL;
    return carrier ? PyObject_CallFunctionObjArgs(carrier, self, PyEval_GetFrame(), NULL)
                   : Py_NewRef(Py_None);
}

PyObject *reduce_handle(Handle *self, PyObject *Py_UNUSED(protocol)) {
    PyObject *reduction = ask_carrier(self);
    if (reduction != Py_None) return reduction;
    Py_DECREF(reduction);
    PyObject *token = usual_token(self);
    /* A pickle that may go to another machine names a function that every release has. */
    PyObject *loader = token ? (PyObject *)Py_TYPE((PyObject *)self) : load_any;
    if (!token && !PyErr_Occurred()) token = call_method(self, "_token_with_ticket", "()");
    PyObject *arguments = token ? PyTuple_Pack(1, token) : NULL;
    reduction = arguments ? PyTuple_Pack(2, loader, arguments) : NULL;
    Py_XDECREF(token);
    Py_XDECREF(arguments);
    return reduction;
}

/* None if this process has not opened the store. */
static PyObject *connection_to(const token_fields *fields) {
    char hex[2 * sizeof fields->store_id];
    for (size_t i = 0; i < sizeof fields->store_id; i++) {
        hex[2 * i] = HEX_DIGITS[fields->store_id[i] >> 4];
        hex[2 * i + 1] = HEX_DIGITS[fields->store_id[i] & 15];
    }
    PyObject *store_id = PyUnicode_FromStringAndSize(hex, sizeof hex);
    PyObject *connection = store_id ? PyObject_CallFunctionObjArgs(already_open, store_id, NULL) : NULL;
    Py_XDECREF(store_id);
    return connection;
}

PyObject *load_handle(PyObject *token) {
    token_fields fields;
    PyObject *connection = parse(token, &fields) ? connection_to(&fields) : NULL;
    Handle *ref =
        connection && connection != Py_None ? new_ref(connection, store_of(connection), fields.nbytes) : NULL;
    Py_XDECREF(connection);
    PyObject *held = ref ? own_hold(ref, pos_try_redeem(ref->store, fields.id, fields.ticket)) : NULL;
    return held || PyErr_Occurred() ? held : PyObject_CallFunctionObjArgs(load_any, token, NULL);
}

PyObject *set_pickling(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "O!SOOO", &PyDict_Type, &carriers, &serving_flag, &blank_token, &already_open,
                          &load_any))
        return NULL;
    Py_INCREF(args); /* keeps all five for good */
    memset(digit_values, -1, sizeof digit_values);
    for (uint32_t value = 0; DIGITS[value]; value++) digit_values[(uint8_t)DIGITS[value]] = value;
    module_key = PyUnicode_InternFromString("__name__");
    address_name = PyUnicode_InternFromString("address");
    return module_key && address_name ? Py_NewRef(Py_None) : NULL;
}
