/* This module's borders: arguments from Python, calls back to it, and statuses from the core. */
#include "handle.h"

#include <string.h>

static PyObject *stall_type, *pointer_name;

int calls_init(void) {
    PyObject *binding = PyImport_ImportModule("pyobjstore._system.binding");
    stall_type = binding ? PyObject_GetAttrString(binding, "Stall") : NULL;
    Py_XDECREF(binding);
    return stall_type && (pointer_name = PyUnicode_InternFromString("pointer")) ? 0 : -1;
}

/* The limited API's own parser wants a tuple and a dict, which take as long to make as a whole get. */
bool sort_arguments(const signature *expected, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                    PyObject **values) {
    const char *function = expected->function, *const *names = expected->names;
    if (count > expected->positional)
        return PyErr_Format(PyExc_TypeError, "%s() takes at most %zd positional arguments (%zd given)",
                            function, expected->positional, count);
    for (Py_ssize_t place = 0; place < count; place++) values[place] = args[place];
    for (Py_ssize_t i = 0, given = keywords ? PyTuple_Size(keywords) : 0; i < given; i++) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        Py_ssize_t place = 0;
        while (names[place] && PyUnicode_CompareWithASCIIString(keyword, names[place])) place++;
        if (!names[place])
            return PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", function,
                                keyword);
        if (place < count)
            return PyErr_Format(PyExc_TypeError, "%s() got multiple values for argument %R", function,
                                keyword);
        values[place] = args[count + i];
    }
    for (Py_ssize_t place = count; place < expected->required; place++)
        if (!values[place])
            return PyErr_Format(PyExc_TypeError, "%s() is missing its argument '%s'", function, names[place]);
    return true;
}

const char *name_in_utf8(PyObject *name) {
    Py_ssize_t length;
    const char *text = PyUnicode_AsUTF8AndSize(name, &length);
    if (!text) PyErr_Clear();
    return text && length > 0 && length <= POS_NAME_MAX && strlen(text) == (size_t)length ? text : NULL;
}

pos_store *store_of(PyObject *connection) {
    PyObject *pointer = PyObject_GetAttr(connection, pointer_name);
    pos_store *store = pointer ? PyLong_AsVoidPtr(pointer) : NULL;
    Py_XDECREF(pointer);
    return store;
}

PyObject *attribute_of(void *object, const char *name) {
    PyObject *interned = PyUnicode_InternFromString(name);
    PyObject *attribute = interned ? PyObject_GetAttr(object, interned) : NULL;
    Py_XDECREF(interned);
    return attribute;
}

PyObject *call_method(void *object, const char *name, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *method = arguments ? attribute_of(object, name) : NULL;
    PyObject *result = method ? PyObject_CallObject(method, arguments) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(arguments);
    return result;
}

bool should_retry(PyObject **stall, int64_t status) {
    if (!*stall) *stall = PyObject_CallNoArgs(stall_type);
    PyObject *endured = *stall ? call_method(*stall, "endure", "(L)", (long long)status) : NULL;
    Py_XDECREF(endured);
    return endured;
}
