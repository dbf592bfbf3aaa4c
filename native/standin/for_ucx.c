/* As much more as UCX's cuda_copy transport calls. The library stands for the driver's
 * libnvidia-ml.so.1 too, which UCX links to. */
#include "standin.h"

const char *nvmlErrorString(int error) { return "this is a stand-in"; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "an error of the stand-in's";
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    if (current()) *device = current()->device;
    return current() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    if (!context && !current()) return CUDA_ERROR_INVALID_CONTEXT;
    *id = 1 + (context ? context : current())->device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? 1 + physical[device] : 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }
CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr address) { return CUDA_SUCCESS; }
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) { return CUDA_SUCCESS; }
CUresult cuMemHostUnregister(void *address) { return CUDA_SUCCESS; }

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxSetFlags(unsigned flags) {
    LOCKED;
    return captures ? violation(__func__, "it spoils a capture, in any mode") : CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *function = strcmp(name, "cuCtxSetFlags") ? NULL : cuCtxSetFlags;
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values,
                                CUdeviceptr address) {
    LOCKED;
    Allocation *found = around(address);
    for (unsigned at = 0; at < count; at++) {
        if (which[at] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(int *)values[at] = found ? CU_MEMORYTYPE_DEVICE : 0;
        else if (which[at] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(char *)values[at] = found && found->managed;
        else if (which[at] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[at] = found ? found->device : -2;
        else if (which[at] == CU_POINTER_ATTRIBUTE_CONTEXT)
            *(CUcontext *)values[at] = found ? &contexts[found->device] : NULL;
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data, unsigned flags) {
    pthread_mutex_lock(&lock);
    finish_stream(stream);
    pthread_mutex_unlock(&lock);
    callback(stream, CUDA_SUCCESS, data);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemRangeGetAttribute(void *value, size_t size, CUmem_range_attribute attribute,
                                CUdeviceptr address, size_t count) {
    *(int *)value = CU_DEVICE_INVALID; /* managed memory has no preferred location */
    return CUDA_SUCCESS;
}
