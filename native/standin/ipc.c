/* The memfds behind what another process can open, and who has each of them open. */
#include "standin.h"

static int is_alive(int pid) {
    struct pollfd exit = {syscall(SYS_pidfd_open, pid, 0), POLLIN};
    int alive = exit.fd >= 0 && poll(&exit, 1, 0) == 0;
    close(exit.fd);
    return alive;
}

static Header *map(int fd, size_t size) {
    return mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

Header *share(size_t size, int *fd) {
    static uint64_t count;
    *fd = memfd_create("standin-cuda", MFD_CLOEXEC);
    if (*fd < 0 || ftruncate(*fd, PAGE + size)) return NULL;
    Header *header = map(*fd, size);
    header->id = (uint64_t)getpid() << 32 | ++count;
    return header;
}

CUresult attach(const Handle *handle, Header **header) {
    char path[64];
    uint64_t id = 0;
    if (handle->pid == getpid()) return violation(__func__, "the exporter cannot open it");
    sprintf(path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (pread(fd, &id, sizeof id, 0) != sizeof id || id != handle->id) {
        close(fd);
        usleep(100000); /* a process that is dying loses its descriptors first */
        return is_alive(handle->pid) ? violation(__func__, "it was freed") : CUDA_ERROR_INVALID_VALUE;
    }
    *header = map(fd, handle->size);
    close(fd);
    int *slot = (*header)->importers;
    while (!__sync_bool_compare_and_swap(slot, 0, getpid())) slot++;
    return CUDA_SUCCESS;
}

void detach(Header *header, size_t size) {
    for (int at = 0; at < IMPORTERS; at++)
        if (__sync_bool_compare_and_swap(&header->importers[at], getpid(), 0)) break;
    munmap(header, PAGE + size);
}

int has_importers(Header *header) {
    for (int at = 0; at < IMPORTERS; at++)
        if (header->importers[at] && is_alive(header->importers[at])) return 1;
    return 0;
}
