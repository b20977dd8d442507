// TensorFlow kernels that move tensors to and from the job's store.
//
// They use TensorFlow's C interface, which compiles in a fraction of a second where the C++ one takes
// many. Only plain arrays are handled here: __init__.py passes all other values through Python.
#include <pthread.h>

#include <cstring>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>

#include "pyobjstore.h"
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

namespace {

using Status = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;
using Tensor = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;
using View = std::unique_ptr<pos_view, decltype(&pos_view_close)>;

Status NewStatus() { return {TF_NewStatus(), TF_DeleteStatus}; }

// Thrown within a kernel, and caught before control returns to TensorFlow.
struct Failure {
    TF_Code code;
    std::string message;
};

void Check(const Status &status) {
    if (TF_GetCode(status.get()) != TF_OK) throw Failure{TF_GetCode(status.get()), TF_Message(status.get())};
}

[[noreturn]] void FailAsStore(int64_t status) {
    TF_Code code = status == POS_NOT_FOUND    ? TF_NOT_FOUND
                   : status == POS_NAME_TAKEN ? TF_ALREADY_EXISTS
                   : status == POS_FULL       ? TF_RESOURCE_EXHAUSTED
                   : status == POS_INVALID    ? TF_INVALID_ARGUMENT
                                              : TF_FAILED_PRECONDITION;
    throw Failure{code, pos_error_message()};
}

template <typename Body>
void Guard(TF_OpKernelContext *context, Body body) {
    Status status = NewStatus();
    try {
        body();
        return;
    } catch (const Failure &failure) {
        TF_SetStatus(status.get(), failure.code, failure.message.c_str());
    } catch (const std::bad_alloc &) {
        TF_SetStatus(status.get(), TF_RESOURCE_EXHAUSTED, "out of memory");
    }
    TF_OpKernelContext_Failure(context, status.get());
}

template <void (*Kernel)(TF_OpKernelContext *)>
void Compute(void *, TF_OpKernelContext *context) {
    Guard(context, [&] { Kernel(context); });
}

pos_store *JobStore() {
    if (pos_store *store = pos_job_store()) return store;
    throw Failure{TF_FAILED_PRECONDITION, "this process has no store: call pyobjstore.tensorflow.load()"};
}

// numpy's dtype.str, or "" for a type that has none.
std::string NumpyType(TF_DataType type) {
    char kind;
    switch (type) {
    case TF_HALF: case TF_FLOAT: case TF_DOUBLE: kind = 'f'; break;
    case TF_INT8: case TF_INT16: case TF_INT32: case TF_INT64: kind = 'i'; break;
    case TF_UINT8: case TF_UINT16: case TF_UINT32: case TF_UINT64: kind = 'u'; break;
    case TF_COMPLEX64: case TF_COMPLEX128: kind = 'c'; break;
    case TF_BOOL: kind = 'b'; break;
    default: return "";
    }
    size_t size = TF_DataTypeSize(type);
    char order = size == 1 ? '|' : __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>';
    return std::string{order, kind} + std::to_string(size);
}

Tensor Input(TF_OpKernelContext *context, int index) {
    Status status = NewStatus();
    TF_Tensor *tensor = nullptr;
    TF_GetInput(context, index, &tensor, status.get());
    Check(status);
    return {tensor, TF_DeleteTensor};
}

// The context owns the data for as long as the kernel runs.
template <typename T>
const T &Scalar(TF_OpKernelContext *context, int index, const char *what) {
    Tensor tensor = Input(context, index);
    if (TF_NumDims(tensor.get()) != 0) throw Failure{TF_INVALID_ARGUMENT, std::string(what) + " must be a scalar"};
    return *static_cast<const T *>(TF_TensorData(tensor.get()));
}

std::string Text(TF_OpKernelContext *context, int index, const char *what) {
    const TF_TString &text = Scalar<TF_TString>(context, index, what);
    // The inline accessors: TensorFlow 2.18 does not export TF_StringGetSize and its kin.
    return {TF_TString_GetDataPointer(&text), TF_TString_GetSize(&text)};
}

// Every op but Raise takes the name first.
std::string Name(TF_OpKernelContext *context) {
    std::string name = Text(context, 0, "name");
    if (name.empty() || name.size() > POS_NAME_MAX || name.find('\0') != std::string::npos)
        throw Failure{TF_INVALID_ARGUMENT, "an object's name must be 1 to 255 bytes of UTF-8 without NUL"};
    return name;
}

void *AllocateOutput(TF_OpKernelContext *context, int index, const int64_t *shape, int rank, size_t size) {
    Status status = NewStatus();
    TF_DataType type = TF_ExpectedOutputDataType(context, index);
    Tensor tensor{TF_AllocateOutput(context, index, type, shape, rank, size, status.get()), TF_DeleteTensor};
    Check(status);
    return TF_TensorData(tensor.get());
}

void ToStore(TF_OpKernelContext *context) {
    std::string name = Name(context);
    Tensor tensor = Input(context, 1);
    std::string type = NumpyType(TF_TensorType(tensor.get()));
    pos_array array = {};
    array.dimensions = TF_NumDims(tensor.get());
    if (type.empty() || array.dimensions > POS_DIMENSIONS_MAX)
        throw Failure{TF_INVALID_ARGUMENT, "this op stores numeric tensors of at most 64 dimensions"};
    type.copy(array.dtype, sizeof array.dtype - 1);
    for (int axis = 0; axis < array.dimensions; axis++) array.shape[axis] = TF_Dim(tensor.get(), axis);
    array.data = TF_TensorData(tensor.get());
    array.size = TF_TensorByteSize(tensor.get());

    pos_naming naming = {};
    naming.name = name.c_str();
    naming.replace = Scalar<bool>(context, 2, "replace");
    pos_id id = pos_array_put(JobStore(), &array, &naming);
    if (id < 0) FailAsStore(id);
    pos_release(JobStore(), id);  // the name keeps it
}

// The tensor uses the view's memory without a copy, and closes the view when it is freed.
void OutputArray(TF_OpKernelContext *context, const pos_array &array, View view) {
    int64_t shape[POS_DIMENSIONS_MAX];
    for (int axis = 0; axis < array.dimensions; axis++) shape[axis] = array.shape[axis];
    auto close = [](void *, size_t, void *owner) { pos_view_close(static_cast<pos_view *>(owner)); };
    TF_DataType type = TF_ExpectedOutputDataType(context, 0);
    Tensor tensor{TF_NewTensor(type, shape, array.dimensions, array.data, array.size, close, view.release()),
                  TF_DeleteTensor};
    if (!tensor) throw Failure{TF_DATA_LOSS, "the stored array is shorter than its shape"};
    Status status = NewStatus();
    TF_SetOutput(context, 0, tensor.get(), status.get());
    Check(status);
}

// Sets the outputs, or returns false if the name has not come within `seconds`.
bool TryFromStore(TF_OpKernelContext *context, double seconds) {
    pos_array array;
    pos_view *opened = nullptr;
    pos_status status = pos_array_get(JobStore(), Name(context).c_str(), seconds, &array, &opened);
    if (status == POS_NOT_FOUND || status == POS_TIMEOUT) return false;
    if (status != POS_OK && status != POS_INVALID) FailAsStore(status);
    View view{status == POS_OK ? opened : nullptr, pos_view_close};
    std::string type = NumpyType(TF_ExpectedOutputDataType(context, 0));
    bool is_plain = view && !array.fortran_order && !type.empty() && type == array.dtype;
    const int64_t nothing = 0;
    if (is_plain) OutputArray(context, array, std::move(view));
    else AllocateOutput(context, 0, &nothing, 1, 0);
    *static_cast<bool *>(AllocateOutput(context, 1, nullptr, 0, sizeof(bool))) = is_plain;
    return true;
}

// The callback is a std::function, and older TensorFlows (2.18) pass one that dies when the kernel
// returns, where newer ones (2.22) pass one that running it frees. Moving it out suits both.
std::function<void()> TakeOver(TF_AsyncOpKernelDoneCallback *callback) {
    auto done = std::exchange(*reinterpret_cast<std::function<void()> *>(callback), [] {});
    TF_RunAsyncOpKernelDoneCallback(callback);
    return done;
}

struct Wait {
    TF_OpKernelContext *context;
    std::function<void()> done;
    double seconds;
};

void *WaitForName(void *argument) {
    std::unique_ptr<Wait> wait{static_cast<Wait *>(argument)};
    Guard(wait->context, [&] {
        if (TryFromStore(wait->context, wait->seconds > 1e9 ? -1 : wait->seconds)) return;
        char seconds[32];
        snprintf(seconds, sizeof seconds, "%g", wait->seconds);
        throw Failure{TF_DEADLINE_EXCEEDED, "no object was named '" + Name(wait->context) + "' within " + seconds + " s"};
    });
    wait->done();
    return nullptr;
}

// A wait gets its own thread. TensorFlow has few, and may need them to make what is awaited.
void FromStore(void *, TF_OpKernelContext *context, TF_AsyncOpKernelDoneCallback *callback) {
    std::function<void()> done = TakeOver(callback);
    bool is_waiting = false;
    Guard(context, [&] {
        double seconds = Scalar<double>(context, 1, "timeout");
        if (!(seconds >= 0)) throw Failure{TF_INVALID_ARGUMENT, "timeout must be 0 or more seconds, or None"};
        if (TryFromStore(context, 0)) return;
        if (seconds == 0)
            throw Failure{TF_NOT_FOUND, "no object is named '" + Name(context) + "'. To wait for it, give a timeout"};
        Wait *wait = new Wait{context, done, seconds};
        pthread_t thread;
        if (int error = pthread_create(&thread, nullptr, WaitForName, wait)) {
            delete wait;
            throw Failure{TF_RESOURCE_EXHAUSTED, std::string("cannot start a thread: ") + strerror(error)};
        }
        pthread_detach(thread);
        is_waiting = true;
    });
    if (!is_waiting) done();
}

template <typename Call>
int64_t Retry(Call call) {
    int64_t result;
    do result = call();
    while (result == POS_BUSY || result == POS_NOTICE);
    return result;
}

void Delete(TF_OpKernelContext *context) {
    std::string name = Name(context);
    pos_store *store = JobStore();
    uint64_t size;
    pos_id id = Retry([&] { return pos_find(store, name.c_str(), 0, &size); });
    if (id == POS_NOT_FOUND || id == POS_TIMEOUT) throw Failure{TF_NOT_FOUND, "no object is named '" + name + "'"};
    if (id < 0) FailAsStore(id);
    int64_t status = Retry([&] { return pos_delete(store, id); });
    pos_release(store, id);
    if (status < 0) FailAsStore(status);
}

// Lets the Python side of a graph fail with any of TensorFlow's error codes.
void Raise(TF_OpKernelContext *context) {
    if (int32_t code = Scalar<int32_t>(context, 0, "code"))
        throw Failure{static_cast<TF_Code>(code), Text(context, 1, "message")};
}

using Specs = std::initializer_list<const char *>;

// Without a shape function, outputs have unknown shapes. A failure here shows as a missing op.
void Register(const char *op, Specs inputs, Specs outputs, Specs attributes, TF_KernelBuilder *kernel) {
    TF_OpDefinitionBuilder *definition = TF_NewOpDefinitionBuilder(op);
    for (const char *spec : inputs) TF_OpDefinitionBuilderAddInput(definition, spec);
    for (const char *spec : outputs) TF_OpDefinitionBuilderAddOutput(definition, spec);
    for (const char *spec : attributes) TF_OpDefinitionBuilderAddAttr(definition, spec);
    TF_OpDefinitionBuilderSetIsStateful(definition, true);
    TF_OpDefinitionBuilderSetShapeInferenceFunction(definition, TF_ShapeInferenceContextSetUnknownShape);
    TF_RegisterOpDefinition(definition, NewStatus().get());
    TF_RegisterKernelBuilder(op, kernel, NewStatus().get());
}

template <void (*Kernel)(TF_OpKernelContext *)>
void RegisterAction(const char *op, Specs inputs, Specs attributes = {}) {
    Register(op, inputs, {}, attributes, TF_NewKernelBuilder(op, "CPU", nullptr, Compute<Kernel>, nullptr));
}

__attribute__((constructor)) void RegisterAll() {
    RegisterAction<ToStore>("PyobjstorePut", {"key: string", "value: T", "replace: bool"}, {"T: type"});
    RegisterAction<Delete>("PyobjstoreDelete", {"key: string"});
    RegisterAction<Raise>("PyobjstoreRaise", {"code: int32", "message: string"});
    Register("PyobjstoreGet", {"key: string", "timeout: double"}, {"value: dtype", "is_plain: bool"}, {"dtype: type"},
             TF_NewAsyncKernelBuilder("PyobjstoreGet", "CPU", nullptr, FromStore, nullptr));
}

}  // namespace
