/* The two kinds of value that need no codec, as frames and back: arrays, and plain values.
 * A plain value is small and made of built-in types alone, so it has no buffers or Refs to look for.
 *
 * The codecs read these frames too. They get every frame that is not exactly as expected here, and say what
 * is wrong with it. */
#include "handle.h"

#define NPY_NO_DEPRECATED_API NPY_1_25_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION /* numpy 1.26 has the same */
#include <numpy/arrayobject.h>
#include <string.h>

#define ALIGNMENT 64
#define PREFIX_SIZE 8
#define KIND_AT 3
enum { KIND_ARRAY = 1, KIND_PICKLE };

/* Bounds the work that is lost on a value that turns out not to be plain, and ends the walk of a cycle. */
#define PLAIN_BYTES_MAX (120 * 1024)
#define PLAIN_DEPTH_MAX 32
#define BYTES_PER_ITEM 8

static PyObject *dumps, *loads, *protocol;

/* ---- Arrays ---- */

typedef char dtype_text[sizeof((pos_array){0}.dtype)];

/* numpy takes longer to write or parse a dtype's text than the store takes for a put. */
static struct {
    PyArray_Descr *dtype;
    dtype_text text;
} numbers[NPY_HALF + 1]; /* by type number, in this machine's byte order */

static int ask_for_text(PyArray_Descr *dtype, dtype_text text) {
    PyObject *string = attribute_of(dtype, "str");
    Py_ssize_t length;
    const char *characters = string ? PyUnicode_AsUTF8AndSize(string, &length) : NULL;
    int outcome = characters ? length < (Py_ssize_t)sizeof(dtype_text) : -1;
    if (outcome > 0) strncpy(text, characters, sizeof(dtype_text) - 1)[sizeof(dtype_text) - 1] = 0;
    Py_XDECREF(string);
    return outcome;
}

/* 0 unless the text says all there is to say about the dtype. */
static int text_of(PyArray_Descr *dtype, dtype_text text) {
    int type = dtype->type_num;
    if (type < 0 || type > NPY_HALF || type == NPY_OBJECT || type == NPY_VOID || PyDataType_METADATA(dtype) ||
        PyDataType_HASFIELDS(dtype))
        return 0;
    if (!numbers[type].dtype || !PyArray_ISNBO(dtype->byteorder)) return ask_for_text(dtype, text);
    memcpy(text, numbers[type].text, sizeof(dtype_text));
    return 1;
}

static PyArray_Descr *dtype_from(const dtype_text text) {
    for (int type = 0; type <= NPY_HALF; type++)
        if (numbers[type].dtype && numbers[type].text[1] == text[1] && !strcmp(numbers[type].text, text))
            return (PyArray_Descr *)Py_NewRef((PyObject *)numbers[type].dtype);
    PyArray_Descr *dtype = NULL;
    PyObject *string = PyUnicode_FromString(text);
    if (string) PyArray_DescrConverter(string, &dtype);
    Py_XDECREF(string);
    return dtype;
}

/* Whether a strided array is nearer to Fortran order than to C's. The codecs choose in the same way. */
static bool leans_to_fortran(PyArrayObject *array) {
    npy_intp first = labs(PyArray_STRIDE(array, 0));
    return 0 < first && first < labs(PyArray_STRIDE(array, PyArray_NDIM(array) - 1));
}

static int frame_from_array(PyArrayObject *array, frame_parts *frame) {
    pos_array described;
    int outcome = text_of(PyArray_DESCR(array), described.dtype);
    if (outcome <= 0) return outcome;
    described.fortran_order = !PyArray_IS_C_CONTIGUOUS(array);
    if (described.fortran_order && !PyArray_IS_F_CONTIGUOUS(array)) {
        /* The codecs gather a large one straight into the store. */
        if (PyArray_NBYTES(array) > POS_SMALL_MAX) return 0;
        described.fortran_order = leans_to_fortran(array);
        frame->copy = PyArray_NewCopy(array, described.fortran_order ? NPY_FORTRANORDER : NPY_CORDER);
        if (!(array = (PyArrayObject *)frame->copy)) return -1;
    }
    frame->sizes[1] = (uint64_t)PyArray_ITEMSIZE(array);
    described.dimensions = PyArray_NDIM(array);
    for (int axis = 0; axis < described.dimensions; axis++)
        frame->sizes[1] *= described.shape[axis] = (uint64_t)PyArray_DIM(array, axis);
    frame->sizes[0] = pos_array_head(&described, frame->head);
    frame->parts[1] = PyArray_DATA(array);
    return 1;
}

/* Takes over the reference to `dtype`. */
static PyObject *array_on(void *items, PyArray_Descr *dtype, int dimensions, npy_intp *shape, int flags,
                          PyObject *base) {
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, dimensions, shape, NULL, items, flags, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(base))) Py_CLEAR(array);
    return array;
}

PyObject *byte_array_on(void *bytes, uint64_t size, PyObject *base) {
    return array_on(bytes, PyArray_DescrFromType(NPY_UINT8), 1, &(npy_intp){(npy_intp)size}, NPY_ARRAY_CARRAY,
                    base);
}

bool extent_of(PyObject *buffer, void **data, uint64_t *size) {
    PyObject *array = PyArray_Check(buffer)
                          ? Py_NewRef(buffer)
                          : PyArray_FromBuffer(buffer, PyArray_DescrFromType(NPY_UINT8), -1, 0);
    if (!array) return false;
    *data = PyArray_DATA((PyArrayObject *)array);
    *size = (uint64_t)PyArray_NBYTES((PyArrayObject *)array);
    Py_DECREF(array);
    return true;
}

static int array_from_frame(const frame_memory *frame, bool readonly, PyObject **value) {
    pos_array found;
    if (pos_array_parse(frame->bytes, frame->size, &found)) return 0;
    npy_intp shape[POS_DIMENSIONS_MAX];
    uint64_t count = 1;
    for (int axis = 0; axis < found.dimensions; axis++) count *= shape[axis] = (npy_intp)found.shape[axis];
    int flags = (found.fortran_order ? NPY_ARRAY_F_CONTIGUOUS : 0) | (readonly ? 0 : NPY_ARRAY_WRITEABLE);
    PyArray_Descr *dtype = dtype_from(found.dtype);
    *value = dtype ? array_on(found.data, dtype, found.dimensions, shape, flags, frame->owner) : NULL;
    /* The core has checked the size that it reads from the text, which numpy may read otherwise. */
    if (*value && count * PyArray_ITEMSIZE((PyArrayObject *)*value) != found.size) Py_CLEAR(*value);
    if (!*value && PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    if (!*value) PyErr_Clear();
    return *value != NULL;
}

/* ---- Plain values ---- */

/* The name of a built-in type that holds no other values. Sets the bytes that it takes beyond an item's. */
static const char *atom_name(PyObject *value, Py_ssize_t *size) {
    *size = 0;
    if (PyFloat_CheckExact(value)) return "float";
    if (PyLong_CheckExact(value)) return "int";
    if (PyUnicode_CheckExact(value)) return *size = PyUnicode_GetLength(value), "str";
    if (PyBytes_CheckExact(value)) return *size = PyBytes_Size(value), "bytes";
    if (PyByteArray_CheckExact(value)) return *size = PyByteArray_Size(value), "bytearray";
    return PyBool_Check(value) ? "bool" : value == Py_None ? "NoneType" : NULL;
}

static const char *container_name(PyObject *value) {
    return PyDict_CheckExact(value)        ? "dict"
           : PyList_CheckExact(value)      ? "list"
           : PyTuple_CheckExact(value)     ? "tuple"
           : PySet_CheckExact(value)       ? "set"
           : PyFrozenSet_CheckExact(value) ? "frozenset"
                                           : NULL;
}

static int is_plain(PyObject *value, int depth, Py_ssize_t *room);

/* Takes over `items`: a list that no other thread can change, or NULL after an error. */
static int are_plain(PyObject *items, int depth, Py_ssize_t *room) {
    if (!items) return -1;
    int outcome = 1;
    for (Py_ssize_t i = 0, count = PyList_Size(items); outcome > 0 && i < count; i++)
        outcome = is_plain(PyList_GetItem(items, i), depth + 1, room);
    Py_DECREF(items);
    return outcome;
}

static int is_plain(PyObject *value, int depth, Py_ssize_t *room) {
    Py_ssize_t size;
    if (atom_name(value, &size)) return (*room -= size) >= 0;
    if (!container_name(value) || depth == PLAIN_DEPTH_MAX) return 0;
    if ((*room -= PyObject_Size(value) * BYTES_PER_ITEM) < 0) return 0;
    if (!PyDict_CheckExact(value)) return are_plain(PySequence_List(value), depth, room);
    int outcome = are_plain(PyDict_Values(value), depth, room);
    return outcome > 0 ? are_plain(PyDict_Keys(value), depth, room) : outcome;
}

PyObject *pickle_plain(PyObject *Py_UNUSED(module), PyObject *value) {
    int outcome = is_plain(value, 0, &(Py_ssize_t){PLAIN_BYTES_MAX});
    if (outcome <= 0) return outcome ? NULL : Py_NewRef(Py_None);
    return PyObject_CallFunctionObjArgs(dumps, value, protocol, NULL);
}

/* A plain value's head is 64 bytes, with the header [length of the body, 0, 0, [], {"plain": true}, type].
 * These are its msgpack before and after the length. */
#define PLAIN_LIST '\x96'
static const char PLAIN_PREFIX[] = {'P', 'O', 1, KIND_PICKLE};
static const char PLAIN_PLAN[] = {0, 0, '\x90', '\x81', '\xa5', 'p', 'l', 'a', 'i', 'n', '\xc3'};
enum { FIXINT_END = 0x80, FIXSTR = 0xa0, UINT8 = 0xcc, UINT64 = 0xcf };

static void write_plain_head(char *head, uint64_t body_size, const char *type_name) {
    char *at = (char *)memset(head, 0, ALIGNMENT) + PREFIX_SIZE;
    *at++ = PLAIN_LIST;
    int width = 0; /* of the length: 1 << width bytes */
    while (width < 3 && body_size >> (8 << width)) width++;
    if (body_size >= FIXINT_END) *at++ = (char)(UINT8 + width);
    for (int byte = 1 << width; byte--;) *at++ = (char)(body_size >> 8 * byte);
    at = mempcpy(at, PLAIN_PLAN, sizeof PLAIN_PLAN);
    *at++ = (char)(FIXSTR | strlen(type_name));
    at = stpcpy(at, type_name);
    memcpy(head, PLAIN_PREFIX, sizeof PLAIN_PREFIX);
    head[sizeof PLAIN_PREFIX] = (char)(at - head - PREFIX_SIZE);
}

static bool has_plain_head(const frame_memory *frame) {
    const char *at = frame->bytes + PREFIX_SIZE;
    if (memcmp(frame->bytes, PLAIN_PREFIX, sizeof PLAIN_PREFIX) || *at++ != PLAIN_LIST) return false;
    uint8_t tag = (uint8_t)*at++;
    uint64_t body_size = tag < FIXINT_END ? tag : 0;
    if (tag >= UINT8 && tag <= UINT64)
        for (int bytes = 1 << (tag - UINT8); bytes--;) body_size = body_size << 8 | (uint8_t)*at++;
    return body_size == frame->size - ALIGNMENT && !memcmp(at, PLAIN_PLAN, sizeof PLAIN_PLAN);
}

static int frame_from_plain(PyObject *value, frame_parts *frame) {
    static char stop_and_zeros[1 + ALIGNMENT] = ".";
    size_t opening = 0, closing = 0;
    if (PyBytes_CheckExact(value)) {
        /* Pickling would copy them once more, so what it would write around them is written here: the
         * opcodes PROTO 5 and BINBYTES8 with their length, and then STOP. */
        char *at = mempcpy(frame->head + ALIGNMENT, "\x80\x05\x8e", 3);
        for (int byte = 0; byte < 8; byte++) *at++ = (char)((uint64_t)PyBytes_Size(value) >> 8 * byte);
        opening = (size_t)(at - frame->head - ALIGNMENT);
        closing = 1;
    } else if (!(frame->copy = pickle_plain(NULL, value)) || frame->copy == Py_None) {
        return frame->copy ? 0 : -1;
    }
    PyObject *middle = frame->copy ? frame->copy : value;
    frame->parts[1] = PyBytes_AsString(middle);
    frame->sizes[1] = (uint64_t)PyBytes_Size(middle);
    uint64_t used = opening + frame->sizes[1] + closing, padding = -used % ALIGNMENT;
    frame->sizes[0] = ALIGNMENT + opening;
    frame->parts[2] = stop_and_zeros + 1 - closing;
    frame->sizes[2] = closing + padding;
    const char *name = atom_name(value, &(Py_ssize_t){0});
    write_plain_head(frame->head, used + padding, name ? name : container_name(value));
    return 1;
}

static int plain_from_frame(const frame_memory *frame, PyObject **value) {
    enum { READ_ONLY = 0x100 }; /* PyBUF_READ, which the limited API names only from 3.11 on */
    if (!has_plain_head(frame)) return 0;
    PyObject *body =
        PyMemoryView_FromMemory(frame->bytes + ALIGNMENT, (Py_ssize_t)frame->size - ALIGNMENT, READ_ONLY);
    *value = body ? PyObject_CallFunctionObjArgs(loads, body, NULL) : NULL;
    Py_XDECREF(body);
    return *value ? 1 : -1;
}

/* ---- Either ---- */

int frame_from_value(PyObject *value, frame_parts *frame) {
    frame->copy = NULL;
    frame->parts[0] = frame->parts[2] = frame->head;
    frame->sizes[2] = 0;
    return PyArray_CheckExact(value) ? frame_from_array((PyArrayObject *)value, frame)
                                     : frame_from_plain(value, frame);
}

int value_from_frame(const frame_memory *frame, bool readonly, PyObject **value) {
    if (frame->size < ALIGNMENT) return 0;
    return frame->bytes[KIND_AT] == KIND_ARRAY ? array_from_frame(frame, readonly, value)
                                               : plain_from_frame(frame, value);
}

int values_init(void) {
    if (_import_array() < 0) return -1;
    for (int type = 0; type <= NPY_HALF; type++)
        if (PyTypeNum_ISNUMBER(type) && (!(numbers[type].dtype = PyArray_DescrFromType(type)) ||
                                         ask_for_text(numbers[type].dtype, numbers[type].text) < 0))
            return -1;
    PyObject *pickle = PyImport_ImportModule("pickle");
    bool found = pickle && (dumps = PyObject_GetAttrString(pickle, "dumps")) &&
                 (loads = PyObject_GetAttrString(pickle, "loads")) && (protocol = PyLong_FromLong(5));
    Py_XDECREF(pickle);
    return found ? 0 : -1;
}
