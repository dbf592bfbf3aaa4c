/* Streams and events.
 *
 * Nothing runs until something is waited for or asked about. Then that stream's work runs, and the
 * seed decides which other streams' work runs in between. So without a wait, a read may come before
 * the write that it should follow, or after the write that it should precede.
 *
 * A host function runs on a thread, and only once it is needed. Tests use one that sleeps, to make
 * what is queued behind it certain to be late.
 */
#include "standin.h"

typedef struct Work {
    struct Work *next;
    enum { COPY, UPLOAD, FILL, WAIT, CALL, SIGNAL } kind;
    CUdeviceptr to, from;
    size_t size;
    CUstream other; /* WAIT: until that has done `size` pieces of work */
    CUhostFn fn;
    CUevent event; /* SIGNAL: tell other processes that its record number `size` is complete */
} Work;

struct CUstream_st {
    CUstream next;
    Work *first, *last;
    uint64_t queued, done;
    int device, calling, is_capturing;
};

struct CUevent_st {
    CUevent next; /* among those that this process has made for others */
    CUstream stream;
    uint64_t position;
    int device, fd, imported, asks;
    Header *header;
};

long live_events;
int captures;

static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUstream_st legacy[DEVICES] = {{.next = &legacy[1]}, {.device = 1}};
static CUstream streams = legacy;
static CUevent exported;
static unsigned seed;
static int is_seeded, is_serving, has_faulted, frees;
static long copied, blocks;

void standin_seed(unsigned value) {
    seed = value;
    is_seeded = 1;
}

/* How many bytes this process has copied from one device address to another. */
long standin_copied(void) { return copied; }

/* How often the main thread has blocked on a stream or an event. */
long standin_blocks(void) { return blocks; }

/* As after a bad kernel: no more work runs, and every wait fails. */
void standin_fault(void) { has_faulted = 1; }

static unsigned draw(unsigned below) {
    const char *given = getenv("STANDIN_CUDA_SEED");
    if (!is_seeded) standin_seed(given ? atoi(given) : 0);
    return rand_r(&seed) % below;
}

static CUstream named(CUstream stream) {
    return (uintptr_t)stream > 2 ? stream : &legacy[current()->device];
}

static void start(void *(*run)(void *), void *argument) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, run, argument);
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Running the work */

static void retire(CUstream stream) {
    Work *work = stream->first;
    stream->first = work->next;
    stream->done++;
    free(work);
    pthread_cond_broadcast(&changed);
}

static void *call(void *argument) {
    CUstream stream = argument;
    stream->first->fn((void *)stream->first->from);
    LOCKED;
    stream->calling = 0;
    retire(stream);
    return NULL;
}

static int can_run(Work *work) {
    return work && work->kind != CALL && (work->kind != WAIT || work->other->done >= work->size);
}

static void run_one(CUstream stream) {
    Work *work = stream->first;
    if (work->kind == SIGNAL) {
        if (work->event->header) work->event->header->done = work->size;
    } else if (work->kind != WAIT) {
        char *to = bytes_at(work->to, work->size);
        char *from = work->kind == COPY ? bytes_at(work->from, work->size) : (char *)work->from;
        if (to && work->kind == FILL) memset(to, work->from, work->size);
        else if (to && from) memmove(to, from, work->size);
        if (work->kind == UPLOAD) free(from);
        if (work->kind == COPY) copied += work->size;
    }
    retire(stream);
}

/* Whether the first `count` pieces of a stream's work are done, after running what can be. */
static int advance(CUstream stream, uint64_t count) {
    while (stream->done < count && !has_faulted) {
        Work *work = stream->first;
        if (work->kind == CALL) {
            if (!stream->calling++) start(call, stream);
            return 0;
        }
        if (!can_run(work)) {
            if (!advance(work->other, work->size)) return 0;
            continue;
        }
        for (CUstream other = streams; other; other = other->next)
            while (other != stream && can_run(other->first) && draw(3) == 0) run_one(other);
        run_one(stream);
    }
    return !has_faulted;
}

static CUresult finish(CUstream stream, uint64_t count) {
    if (gettid() == getpid()) blocks++;
    while (!advance(stream, count) && !has_faulted) pthread_cond_wait(&changed, &lock);
    return has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult finish_stream(CUstream stream) { return finish(named(stream), named(stream)->queued); }

static void finish_everything(void) {
    for (CUstream each = streams; each; each = each->next)
        if (each->first) finish(each, each->queued);
}

void finish_to_free(void) {
    frees++;
    finish_everything();
    frees--;
    pthread_cond_broadcast(&changed);
}

void wait_for_frees(void) {
    while (frees) pthread_cond_wait(&changed, &lock);
}

/* A GPU goes on whatever its process is doing, so a thread runs what other processes ask about. */
static void *serve(void *unused) {
    for (int is_owed = 1; is_owed;) {
        usleep(200);
        LOCKED;
        is_owed = 0;
        for (CUevent each = exported; each; each = each->next) {
            if (each->header->wanted > each->header->done) advance(each->stream, each->position);
            is_owed |= each->header->recorded > each->header->done;
        }
        is_serving = is_owed;
    }
    return NULL;
}

/* Queueing it */

static CUresult enqueue(CUstream stream, Work work) {
    wait_for_frees();
    stream = named(stream);
    if (stream->is_capturing) return violation("a stream", "it was given work during its capture");
    Work *copy = memcpy(malloc(sizeof work), &work, sizeof work);
    stream->last = *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->queued++;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    *stream = calloc(1, sizeof **stream); /* never freed, since other streams may wait on it */
    (*stream)->next = streams;
    (*stream)->device = current()->device;
    streams = *stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    UNSAFE_IN_A_CAPTURE;
    return finish_stream(stream);
}

CUresult cuStreamQuery(CUstream stream) {
    IN_CONTEXT;
    UNSAFE_IN_A_CAPTURE;
    if (named(stream)->is_capturing) return violation(__func__, "it spoils that stream's capture");
    if (has_faulted) return CUDA_ERROR_ILLEGAL_ADDRESS;
    return named(stream)->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    IN_CONTEXT;
    if (captures) return violation(__func__, "it spoils a capture, in any mode");
    finish_everything();
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT;
    if (event->imported) return violation(__func__, "a stream would hang if that process died");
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

/* As with pageable memory: a download is complete on return, and an upload has only been staged. */
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    if (around(to) && around(from))
        return enqueue(stream, (Work){.kind = COPY, .to = to, .from = from, .size = size});
    CUresult status = finish_stream(stream);
    if (status) return status;
    if (around(to)) {
        CUdeviceptr staged = (CUdeviceptr)memcpy(malloc(size), (void *)from, size);
        return enqueue(stream, (Work){.kind = UPLOAD, .to = to, .from = staged, .size = size});
    }
    char *source = bytes_at(from, size);
    if (!source) return CUDA_ERROR_INVALID_VALUE;
    memmove((void *)to, source, size);
    return CUDA_SUCCESS;
}

/* Capturing a graph. Nothing is recorded: what matters is what may not be done meanwhile. */

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    stream->is_capturing = 1;
    captures++;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    stream->is_capturing = 0;
    captures--;
    *graph = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    IN_CONTEXT;
    *status = named(stream)->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

/* Events */

static CUevent new_event(void) {
    CUevent event = calloc(1, sizeof *event); /* never freed, since queued work may name it */
    event->device = current()->device;
    live_events++;
    return event;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    if (flags & CU_EVENT_INTERPROCESS && !(flags & CU_EVENT_DISABLE_TIMING))
        return CUDA_ERROR_INVALID_VALUE;
    *event = new_event();
    if (flags & CU_EVENT_INTERPROCESS) {
        (*event)->header = share(0, &(*event)->fd);
        (*event)->next = exported;
        exported = *event;
    }
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    wait_for_frees();
    stream = named(stream);
    if (stream->device != event->device) return violation(__func__, "they are of two contexts");
    if (stream->is_capturing) return violation(__func__, "the event would be part of the capture");
    if (event->header) {
        enqueue(stream, (Work){.kind = SIGNAL, .event = event, .size = ++event->header->recorded});
        if (!is_serving++) start(serve, NULL);
    }
    event->stream = stream;
    event->position = stream->queued;
    event->asks = stream->first ? draw(3) : 0;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    LOCKED;
    UNSAFE_IN_A_CAPTURE;
    if (event->imported) {
        event->header->wanted = event->header->recorded;
        return event->header->done >= event->header->wanted ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    }
    if (has_faulted) return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (event->asks-- > 0) return CUDA_ERROR_NOT_READY;
    return !event->stream || advance(event->stream, event->position) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT;
    UNSAFE_IN_A_CAPTURE;
    if (event->imported) return violation(__func__, "a thread would hang if that process died");
    return event->stream ? finish(event->stream, event->position) : CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    LOCKED;
    if (event->header && !event->imported) {
        if (has_importers(event->header))
            return violation(__func__, "another process still has it open");
        CUevent *link = &exported;
        while (*link != event) link = &(*link)->next;
        *link = event->next;
        close(event->fd);
    }
    if (event->header) detach(event->header, 0);
    event->header = NULL;
    live_events--;
    return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
    IN_CONTEXT;
    if (!event->header) return violation(__func__, "it was not made for other processes");
    Handle made = {getpid(), event->fd, 0, event->header->id, 0};
    memcpy(memset(handle, 0, sizeof *handle), &made, sizeof made);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle opaque) {
    IN_CONTEXT;
    Handle handle;
    Header *header;
    memcpy(&handle, &opaque, sizeof handle);
    CUresult status = attach(&handle, &header);
    if (status) return status;
    *event = new_event();
    (*event)->header = header;
    (*event)->imported = 1;
    return CUDA_SUCCESS;
}
