/* Starting the driver, its devices, and each thread's context. */
#include "standin.h"

enum { DEPTH = 32 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct CUctx_st contexts[DEVICES] = {{0}, {1}};
int physical[DEVICES];

static __thread CUcontext stack[DEPTH];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;
static int visible = -1, started_in;

int standin_has_started(void) { return started_in != 0; }

CUcontext current(void) { return depth ? stack[depth - 1] : NULL; }

int is_relaxed(void) { return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED; }

CUresult violation(const char *function, const char *what) {
    const char *log = getenv("STANDIN_CUDA_LOG");
    int fd = log ? open(log, O_WRONLY | O_APPEND | O_CREAT, 0600) : dup(STDERR_FILENO);
    dprintf(fd, "%s in %d: %s\n", function, getpid(), what);
    close(fd);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult refusal(const char *function) {
    if (started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED; /* as in a fork */
    return depth ? CUDA_SUCCESS : violation(function, "no context is current");
}

CUresult cuInit(unsigned flags) {
    if (started_in && started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    LOCKED;
    if (visible < 0) {
        const char *list = getenv("CUDA_VISIBLE_DEVICES");
        started_in = getpid();
        visible = 0;
        for (list = list ? list : "0,1"; *list && visible < DEVICES; list++) {
            if (*list == ',') continue;
            if (*list < '0' || *list >= '0' + DEVICES) break;
            physical[visible++] = *list - '0';
        }
    }
    return visible ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    switch (error) {
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_NOT_INITIALIZED);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = visible;
    return visible < 0 ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal < visible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid, 'a' + physical[device], sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (device >= visible) return CUDA_ERROR_INVALID_DEVICE;
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    if (depth == DEPTH) return violation(__func__, "contexts are pushed and not popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    IN_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}
