/* A stand-in for libcuda.so.1, for tests on machines with no GPU. It is never installed.
 *
 * It is stricter than the real driver, so that a mistake shows:
 * - Device addresses cannot be read by the host, differ by process, and are reused.
 * - Queued work runs late, in an order drawn from $STANDIN_CUDA_SEED. See streams.c.
 * - What the real driver leaves undefined, and whatever would spoil the capture of a graph, is a
 *   violation: a line in the file $STANDIN_CUDA_LOG.
 * - Freeing and unmapping wait for every stream, and keep all threads from queueing work meanwhile.
 * - It has two devices, and obeys CUDA_VISIBLE_DEVICES. Each can map the other's exports, seen or
 *   not, unless $STANDIN_CUDA_NO_PEERS is set.
 *
 * Functions named standin_* are for the tests.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DEVICES = 2, PAGE = 4096, IMPORTERS = 256 };

struct CUctx_st { int device; };

/* The first page of the memfd behind an allocation or an interprocess event. */
typedef struct {
    uint64_t id;
    int importers[IMPORTERS];
    _Atomic uint64_t recorded, done, wanted; /* of an event */
} Header;

typedef struct {
    int pid, fd, physical;
    uint64_t id, size;
} Handle;

typedef struct Allocation {
    struct Allocation *next;
    CUdeviceptr address;
    size_t size;
    Header *header; /* the bytes follow it */
    int fd, device, managed;
    int opens; /* 0 unless it is another process's */
} Allocation;

#pragma GCC visibility push(hidden)

/* contexts.c */
extern pthread_mutex_t lock;
extern struct CUctx_st contexts[DEVICES];
extern int physical[DEVICES];
CUcontext current(void);
CUresult violation(const char *function, const char *what);
CUresult refusal(const char *function);
int is_relaxed(void);

/* ipc.c */
Header *share(size_t size, int *fd);
CUresult attach(const Handle *handle, Header **header);
void detach(Header *header, size_t size);
int has_importers(Header *header);

/* memory.c */
Allocation *around(CUdeviceptr address);
char *bytes_at(CUdeviceptr address, size_t size);

/* streams.c */
extern long live_events;
extern int captures;
void finish_to_free(void);
void wait_for_frees(void);
CUresult finish_stream(CUstream stream);

#pragma GCC visibility pop

static inline void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define IN_CONTEXT \
    CUresult refused = refusal(__func__); \
    if (refused) return refused; \
    LOCKED

/* For the calls that cuThreadExchangeStreamCaptureMode's text calls potentially unsafe. */
#define UNSAFE_IN_A_CAPTURE \
    if (captures && !is_relaxed()) return violation(__func__, "it spoils a capture")
