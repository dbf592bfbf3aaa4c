/* A stand-in for libcuda.so.1, for tests on machines with no GPU. It is never installed.
 *
 * It is stricter than the real driver, so that a mistake shows:
 * - Device addresses cannot be read by the host, differ by process, and are reused.
 * - Work on a stream is put off until something waits for it, so a missing wait reads stale bytes.
 * - What the real driver leaves undefined is a violation: a line in the file $STANDIN_CUDA_LOG.
 * - It has two devices, which cannot reach each other's exports, and obeys CUDA_VISIBLE_DEVICES.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DEVICES = 2, PAGE = 4096, IMPORTERS = 256, DEPTH = 32 };

/* The first page of each allocation's memfd, which every process that has it can see. */
typedef struct {
    uint64_t id;
    int importers[IMPORTERS];
} Header;

typedef struct Allocation {
    struct Allocation *next;
    CUdeviceptr address;
    size_t size;
    Header *header; /* the bytes follow it */
    int fd, device, managed;
    int opens; /* 0 unless it is another process's */
} Allocation;

typedef struct {
    int pid, fd, physical;
    uint64_t id, size;
} Handle;

typedef struct Work {
    struct Work *next;
    enum { COPY, FILL, WAIT, CALL } kind;
    CUdeviceptr to, from;
    size_t size;
    CUstream other; /* WAIT: until that has done `size` pieces of work */
    CUhostFn fn;
} Work;

struct CUctx_st { int device; };
struct CUevent_st { CUstream stream; uint64_t position; };
struct CUstream_st {
    CUstream next;
    Work *first, *last;
    uint64_t queued, done;
    int calling, asked;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUctx_st contexts[DEVICES] = {{0}, {1}};
static __thread CUcontext stack[DEPTH];
static __thread int depth;
static int physical[DEVICES], visible = -1;
static Allocation *allocations;
static struct CUstream_st default_stream;
static CUstream streams = &default_stream;
static long live_streams, live_events;
static size_t largest = SIZE_MAX;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define IN_CONTEXT \
    if (!depth) return violation(__func__, "no context is current"); \
    LOCKED

static CUresult violation(const char *function, const char *what) {
    int fd = open(getenv("STANDIN_CUDA_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(fd, "%s in %d: %s\n", function, getpid(), what);
    close(fd);
    return CUDA_ERROR_INVALID_VALUE;
}

/* For the tests */

/* How many allocations, mappings, streams and events this process has. */
long standin_live(void) {
    LOCKED;
    long count = live_streams + live_events;
    for (Allocation *each = allocations; each; each = each->next) count++;
    return count;
}

/* From now on a larger allocation fails, as on a GPU that is nearly full. */
void standin_limit(size_t size) { largest = size; }

/* Devices and contexts */

CUresult cuInit(unsigned flags) {
    LOCKED;
    if (visible < 0) {
        const char *list = getenv("CUDA_VISIBLE_DEVICES");
        visible = 0;
        for (list = list ? list : "0,1"; *list && visible < DEVICES; list++)
            if (*list != ',') physical[visible++] = *list - '0';
    }
    return visible ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    switch (error) {
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDeviceGetCount(int *count) {
    *count = visible;
    return visible < 0 ? violation(__func__, "cuInit was not called") : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal < visible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid, 'a' + physical[device], sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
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
    static __thread CUstreamCaptureMode current;
    CUstreamCaptureMode before = current;
    current = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

/* Streams */

static Allocation *around(CUdeviceptr address) {
    Allocation *each = allocations;
    while (each && address - each->address >= each->size) each = each->next;
    return each;
}

static char *bytes_at(CUdeviceptr address, size_t size) {
    Allocation *found = around(address);
    if (found && address + size <= found->address + found->size)
        return (char *)found->header + PAGE + (address - found->address);
    violation("a stream", "its work touches memory that is not allocated or mapped");
    return NULL;
}

/* Do the first `count` pieces of a stream's work. False if that would block, and it may not. */
static int advance(CUstream stream, uint64_t count, int may_block) {
    while (stream->done < count) {
        Work *work = stream->first;
        if (work->kind == CALL && !may_block) return 0;
        if (stream->calling) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        if (work->kind == WAIT && work->other->done < work->size) {
            if (!advance(work->other, work->size, may_block)) return 0;
            continue;
        }
        if (work->kind == CALL) {
            stream->calling = 1;
            pthread_mutex_unlock(&lock);
            work->fn((void *)work->from);
            pthread_mutex_lock(&lock);
            stream->calling = 0;
            pthread_cond_broadcast(&changed);
        } else if (work->kind != WAIT) {
            char *to = bytes_at(work->to, work->size);
            char *from = work->kind == COPY ? bytes_at(work->from, work->size) : NULL;
            if (to && from) memmove(to, from, work->size);
            if (to && work->kind == FILL) memset(to, work->from, work->size);
        }
        stream->first = work->next;
        stream->done++;
        free(work);
    }
    return 1;
}

static CUstream named(CUstream stream) { return (uintptr_t)stream > 2 ? stream : &default_stream; }

static CUresult enqueue(CUstream stream, Work work) {
    Work *copy = memcpy(malloc(sizeof work), &work, sizeof work);
    stream = named(stream);
    stream->last = *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->queued++;
    stream->asked = 0;
    return CUDA_SUCCESS;
}

static void finish_everything(void) {
    for (CUstream each = streams; each; each = each->next) advance(each, each->queued, 1);
}

CUresult cuCtxSynchronize(void) {
    IN_CONTEXT;
    finish_everything();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    *stream = calloc(1, sizeof **stream); /* never freed, since other streams may wait on it */
    (*stream)->next = streams;
    streams = *stream;
    live_streams++;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    LOCKED;
    live_streams--;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    IN_CONTEXT;
    stream = named(stream);
    if (stream->done == stream->queued) return CUDA_SUCCESS;
    return stream->asked++ && advance(stream, stream->queued, 0) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    advance(named(stream), named(stream)->queued, 1);
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT;
    if (!event->stream) return CUDA_SUCCESS; /* one that was never recorded counts as complete */
    return enqueue(stream, (Work){.kind = WAIT, .other = event->stream, .size = event->position});
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn fn, void *argument) {
    IN_CONTEXT;
    return enqueue(stream, (Work){.kind = CALL, .fn = fn, .from = (CUdeviceptr)argument});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    IN_CONTEXT;
    return enqueue(stream, (Work){.kind = FILL, .to = to, .from = value, .size = size});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    if (around(to) && around(from))
        return enqueue(stream, (Work){.kind = COPY, .to = to, .from = from, .size = size});
    advance(named(stream), named(stream)->queued, 1); /* as with any pageable memory */
    char *into = around(to) ? bytes_at(to, size) : (char *)to;
    char *source = around(from) ? bytes_at(from, size) : (char *)from;
    if (!into || !source) return CUDA_ERROR_INVALID_VALUE;
    memmove(into, source, size);
    return CUDA_SUCCESS;
}

/* Events */

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    *event = calloc(1, sizeof **event);
    live_events++;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    *event = (struct CUevent_st){named(stream), named(stream)->queued};
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT;
    if (event->stream) advance(event->stream, event->position, 1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    LOCKED;
    free(event);
    live_events--;
    return CUDA_SUCCESS;
}

/* Memory */

static Allocation *map(int fd, size_t size) {
    Allocation *made = calloc(1, sizeof *made);
    made->header = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    made->address = (CUdeviceptr)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    made->size = size;
    made->fd = fd;
    made->device = stack[depth - 1]->device;
    made->next = allocations;
    return allocations = made;
}

static void unmap(Allocation *gone) {
    Allocation **link = &allocations;
    while (*link != gone) link = &(*link)->next;
    *link = gone->next;
    munmap(gone->header, PAGE + gone->size);
    munmap((void *)gone->address, gone->size);
    close(gone->fd);
    free(gone);
}

static int is_alive(int pid) {
    struct pollfd exit = {syscall(SYS_pidfd_open, pid, 0), POLLIN};
    int alive = exit.fd >= 0 && poll(&exit, 1, 0) == 0;
    close(exit.fd);
    return alive;
}

static CUresult allocate(CUdeviceptr *address, size_t size, int managed) {
    static uint64_t count;
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    if (size > largest) return CUDA_ERROR_OUT_OF_MEMORY;
    int fd = memfd_create("standin-cuda", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, PAGE + size)) return CUDA_ERROR_OUT_OF_MEMORY;
    Allocation *made = map(fd, size);
    made->managed = managed;
    made->header->id = (uint64_t)getpid() << 32 | ++count;
    *address = made->address;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT;
    return allocate(address, size, 0);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    IN_CONTEXT;
    return allocate(address, size, 1);
}

CUresult cuMemFree(CUdeviceptr address) {
    LOCKED;
    finish_everything();
    Allocation *found = around(address);
    if (!found || found->address != address || found->opens)
        return violation(__func__, "that is not an allocation of this process");
    for (int at = 0; at < IMPORTERS; at++)
        if (found->header->importers[at] && is_alive(found->header->importers[at]))
            return violation(__func__, "another process still has it open");
    unmap(found);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    IN_CONTEXT;
    Allocation *found = around(address);
    if (!found) return CUDA_ERROR_NOT_FOUND;
    *base = found->address;
    *size = found->size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    LOCKED;
    Allocation *found = around(address);
    if (!found || attribute != CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
        return CUDA_ERROR_INVALID_VALUE;
    *(int *)value = !found->managed && !found->opens;
    return CUDA_SUCCESS;
}

/* IPC */

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    IN_CONTEXT;
    Allocation *found = around(address);
    if (!found || found->address != address || found->managed || found->opens)
        return violation(__func__, "that is not the base of something that can be exported");
    Handle made = {getpid(), found->fd, physical[found->device], found->header->id, found->size};
    memcpy(memset(handle, 0, sizeof *handle), &made, sizeof made);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle opaque, unsigned flags) {
    IN_CONTEXT;
    Handle handle;
    memcpy(&handle, &opaque, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return violation(__func__, "flags must be 1");
    if (handle.pid == getpid()) return violation(__func__, "the exporter cannot open it");
    if (handle.physical != physical[stack[depth - 1]->device])
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;

    Allocation *found = allocations;
    while (found && found->header->id != handle.id) found = found->next;
    if (!found) {
        char path[64];
        uint64_t id = 0;
        sprintf(path, "/proc/%d/fd/%d", handle.pid, handle.fd);
        int fd = open(path, O_RDWR | O_CLOEXEC);
        if (pread(fd, &id, sizeof id, 0) != sizeof id || id != handle.id) {
            close(fd);
            usleep(100000); /* a process that is dying loses its descriptors first */
            return is_alive(handle.pid) ? violation(__func__, "it was freed") : CUDA_ERROR_INVALID_VALUE;
        }
        found = map(fd, handle.size);
        int *slot = found->header->importers;
        while (!__sync_bool_compare_and_swap(slot, 0, getpid())) slot++;
    }
    found->opens++;
    *address = found->address;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    IN_CONTEXT;
    Allocation *found = around(address);
    if (!found || found->address != address || !found->opens)
        return violation(__func__, "that was not opened");
    if (--found->opens == 0) {
        for (int at = 0; at < IMPORTERS; at++)
            __sync_bool_compare_and_swap(&found->header->importers[at], getpid(), 0);
        unmap(found);
    }
    return CUDA_SUCCESS;
}
