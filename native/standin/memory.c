/* Allocations, and mapping those of other processes. */
#include "standin.h"

static Allocation *allocations;
static size_t capacity = 1L << 34, used, peak;

/* How many allocations, mappings and events this process has. */
long standin_live(void) {
    LOCKED;
    long count = live_events;
    for (Allocation *each = allocations; each; each = each->next) count++;
    return count;
}

/* How many bytes this process has allocated. */
size_t standin_used(void) { return used; }

/* The most that it has had since it last asked. */
size_t standin_peak(void) {
    size_t most = peak;
    peak = used;
    return most;
}

/* From now on, this process has room for only so much more than it has. */
void standin_leave_room(size_t size) { capacity = used + size; }

Allocation *around(CUdeviceptr address) {
    Allocation *each = allocations;
    while (each && address - each->address >= each->size) each = each->next;
    return each;
}

char *bytes_at(CUdeviceptr address, size_t size) {
    Allocation *found = around(address);
    if (found && address + size <= found->address + found->size)
        return (char *)found->header + PAGE + (address - found->address);
    violation("a stream", "its work touches memory that is not allocated or mapped");
    return NULL;
}

static Allocation *add(Header *header, size_t size, int fd) {
    void *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Allocation made = {allocations, (CUdeviceptr)address, size, header, fd, current()->device};
    return allocations = memcpy(malloc(sizeof made), &made, sizeof made);
}

static void drop(Allocation *gone) {
    Allocation **link = &allocations;
    while (*link != gone) link = &(*link)->next;
    *link = gone->next;
    detach(gone->header, gone->size);
    munmap((void *)gone->address, gone->size);
    if (gone->fd >= 0) close(gone->fd);
    free(gone);
}

static CUresult allocate(CUdeviceptr *address, size_t size, int managed) {
    int fd;
    wait_for_frees();
    UNSAFE_IN_A_CAPTURE;
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    Header *header = used + size > capacity ? NULL : share(size, &fd);
    if (!header) return CUDA_ERROR_OUT_OF_MEMORY;
    Allocation *made = add(header, size, fd);
    made->managed = managed;
    *address = made->address;
    used += size;
    if (used > peak) peak = used;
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
    UNSAFE_IN_A_CAPTURE;
    finish_to_free();
    Allocation *found = around(address);
    if (!found || found->address != address || found->opens)
        return violation(__func__, "that is not an allocation of this process");
    if (has_importers(found->header))
        return violation(__func__, "another process still has it open");
    used -= found->size;
    drop(found);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device) {
    *size = capacity;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *room, size_t *total) {
    IN_CONTEXT;
    *room = capacity - used;
    *total = capacity;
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
    UNSAFE_IN_A_CAPTURE;
    Handle handle;
    memcpy(&handle, &opaque, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return violation(__func__, "flags must be 1");
    if (handle.physical != physical[current()->device] && getenv("STANDIN_CUDA_NO_PEERS"))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;

    Allocation *found = allocations;
    while (found && !(found->opens && found->header->id == handle.id)) found = found->next;
    if (!found) {
        Header *header;
        CUresult status = attach(&handle, &header);
        if (status) return status;
        found = add(header, handle.size, -1);
    }
    found->opens++;
    *address = found->address;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    IN_CONTEXT;
    UNSAFE_IN_A_CAPTURE;
    finish_to_free();
    Allocation *found = around(address);
    if (!found || found->address != address || !found->opens)
        return violation(__func__, "that was not opened");
    if (--found->opens == 0) drop(found);
    return CUDA_SUCCESS;
}
