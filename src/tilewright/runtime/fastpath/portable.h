/* What differs between compilers, systems and builds, so that the other files need not know. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* ---- Compilers */

#if defined(__GNUC__) || defined(__clang__)
static inline bool product_overflows(int64_t a, int64_t b, int64_t *product) {
    return __builtin_mul_overflow(a, b, product);
}
#else
#include <intrin.h>
static inline bool product_overflows(int64_t a, int64_t b, int64_t *product) {
    *product = (int64_t)((uint64_t)a * (uint64_t)b);
    return __mulh(a, b) != *product >> 63;
}
#endif

/* ---- The environment */

/* Is given a variable, as NAME=value in the system's encoding with its terminator. */
typedef bool Visitor(void *context, const void *variable, size_t bytes);

#ifdef _WIN32
#include <wchar.h>
__declspec(dllimport) wchar_t *__stdcall GetEnvironmentStringsW(void); /* windows.h would take names that we use */
__declspec(dllimport) int __stdcall FreeEnvironmentStringsW(wchar_t *);

/* Visits the variables that are settings, until the visitor returns false. Each C runtime has a copy of the
 * environment, and ours may not be Python's, so this asks the system. */
static bool visit_settings(Visitor *visit, void *context) {
    wchar_t *block = GetEnvironmentStringsW();
    bool visited = block;
    for (const wchar_t *text = block; visited && *text; text += wcslen(text) + 1)
        if (!_wcsnicmp(text, L"TILEWRIGHT_", 11) || !_wcsnicmp(text, L"CUDA_TILE_", 10))
            visited = visit(context, text, (wcslen(text) + 1) * sizeof *text);
    if (block) FreeEnvironmentStringsW(block);
    return visited;
}
#else
extern char **environ;

/* Visits the variables that are settings, until the visitor returns false. */
static inline bool visit_settings(Visitor *visit, void *context) {
    for (char **variable = environ; variable && *variable; variable++) {
        const char *text = *variable;
        bool ours = text[0] == 'T' ? !strncmp(text, "TILEWRIGHT_", 11)
                                   : text[0] == 'C' && !strncmp(text, "CUDA_TILE_", 10);
        if (ours && !visit(context, text, strlen(text) + 1)) return false;
    }
    return true;
}
#endif

/* ---- Python's stable ABI
 *
 * A wheel is built for it, and so serves every Python from 3.11 on. It lacks the names below, which reach into objects,
 * so they are made here from calls. A build for one Python has the real ones. */

#ifndef Py_LIMITED_API
static inline bool prepare_stable_abi(void) { return true; }
#else

#undef PySequence_Fast_GET_SIZE
#undef PySequence_Fast_GET_ITEM
#define PySequence_Fast_GET_SIZE(items) (PyList_Check(items) ? PyList_Size(items) : PyTuple_Size(items))
#define PySequence_Fast_GET_ITEM(items, i) (PyList_Check(items) ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i))
#define PyTuple_GET_SIZE PyTuple_Size
#define PyTuple_GET_ITEM PyTuple_GetItem
#define PyList_GET_SIZE PyList_Size
#define PyList_GET_ITEM PyList_GetItem
#define PyDict_GET_SIZE PyDict_Size
#define PyBytes_GET_SIZE PyBytes_Size
#define PyBytes_AS_STRING PyBytes_AsString
#define PyFloat_AS_DOUBLE PyFloat_AsDouble
#define PyObject_CallOneArg(function, argument) PyObject_CallFunctionObjArgs(function, argument, NULL)

#undef Py_RETURN_NONE /* the headers of 3.12 and 3.13 leave out a reference that 3.11 needs */
#define Py_RETURN_NONE return Py_NewRef(Py_None)

#define PyCell_GET(cell) borrowed(cell, names[CELL_CONTENTS])
#define PyFunction_Check(object) ((PyObject *)Py_TYPE(object) == function_type)
#define PyFunction_GET_CODE(function) borrowed(function, names[FUNCTION_CODE])
#define PyFunction_GET_GLOBALS(function) borrowed(function, names[FUNCTION_GLOBALS])
#define PyFunction_GET_CLOSURE(function) unless_none(borrowed(function, names[FUNCTION_CLOSURE]))
#define PyFunction_GET_DEFAULTS(function) unless_none(borrowed(function, names[FUNCTION_DEFAULTS]))
#define PyFunction_GET_KW_DEFAULTS(function) unless_none(borrowed(function, names[FUNCTION_KW_DEFAULTS]))
#define PyContextVar_Get(variable, otherwise, value) context_value(variable, otherwise, value)
#define _PyType_Lookup(type, name) class_member((PyObject *)(type), name)

enum {
    CELL_CONTENTS, FUNCTION_CODE, FUNCTION_GLOBALS, FUNCTION_CLOSURE, FUNCTION_DEFAULTS, FUNCTION_KW_DEFAULTS,
    CLASS_MRO, CLASS_DICT, VARIABLE_GET, NAME_COUNT
};
static PyObject *names[NAME_COUNT], *function_type;

static bool prepare_stable_abi(void) {
    static const char *const texts[NAME_COUNT] = {"cell_contents", "__code__", "__globals__", "__closure__",
                                                  "__defaults__", "__kwdefaults__", "__mro__", "__dict__", "get"};
    for (int i = 0; i < NAME_COUNT; i++)
        if (!(names[i] = PyUnicode_InternFromString(texts[i]))) return false;
    PyObject *types = PyImport_ImportModule("types");
    function_type = types ? PyObject_GetAttrString(types, "FunctionType") : NULL;
    Py_XDECREF(types);
    return function_type;
}

/* An attribute that its owner keeps alive, or NULL without an exception. */
static PyObject *borrowed(PyObject *owner, PyObject *name) {
    PyObject *value = PyObject_GetAttr(owner, name);
    if (!value) PyErr_Clear();
    Py_XDECREF(value);
    return value;
}

static inline PyObject *unless_none(PyObject *value) { return value == Py_None ? NULL : value; }

static int context_value(PyObject *variable, PyObject *otherwise, PyObject **value) {
    *value = PyObject_CallMethodObjArgs(variable, names[VARIABLE_GET], otherwise, NULL);
    return *value ? 0 : -1;
}

/* What the first class in the method resolution order holds under a name, borrowed; or NULL without an exception. */
static PyObject *class_member(PyObject *type, PyObject *name) {
    PyObject *classes = borrowed(type, names[CLASS_MRO]), *member = NULL;
    for (Py_ssize_t i = 0; classes && !member && i < PyTuple_Size(classes); i++) {
        PyObject *members = PyObject_GetAttr(PyTuple_GetItem(classes, i), names[CLASS_DICT]);
        if (members && PySequence_Contains(members, name) > 0) member = PyObject_GetItem(members, name);
        Py_XDECREF(members);
        PyErr_Clear();
    }
    Py_XDECREF(member);
    return member;
}
#endif
