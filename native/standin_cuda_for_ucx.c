/* The stand-in driver, and as much more as UCX's cuda_copy transport calls. It stands for the
 * driver's libnvidia-ml.so.1 too, which UCX links to. */
#include "standin_cuda.c"

const char *nvmlErrorString(int error) { return "this is a stand-in"; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "an error of the stand-in's";
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    if (depth) *device = stack[depth - 1]->device;
    return depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    if (!context && !depth) return CUDA_ERROR_INVALID_CONTEXT;
    *id = 1 + (context ? context : stack[depth - 1])->device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? 1 + physical[device] : 0;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device) {
    *size = 1L << 34;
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

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *function = NULL;
    if (status) *status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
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

CUresult cuEventQuery(CUevent event) {
    LOCKED;
    return !event->stream || advance(event->stream, event->position, 0) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data, unsigned flags) {
    pthread_mutex_lock(&lock);
    advance(named(stream), named(stream)->queued, 1);
    pthread_mutex_unlock(&lock);
    callback(stream, CUDA_SUCCESS, data);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
