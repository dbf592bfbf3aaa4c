/* Python's own mmap keeps a descriptor open for each mapping, and a receiver may hold thousands. */

#define PROT_READ 1
#define PROT_WRITE 2
#define MAP_SHARED 1
#define MAP_PRIVATE 2
#define MAP_ANONYMOUS 0x20
#define MAP_NORESERVE 0x4000
#define MREMAP_MAYMOVE 1
#define MREMAP_FIXED 2
#define MADV_DONTNEED 4
#define MADV_HUGEPAGE 14

void *mmap(void *address, size_t size, int protection, int flags, int fd, long offset);
void *mremap(void *address, size_t size, size_t new_size, int flags, ...);
int munmap(void *address, size_t size);
int madvise(void *address, size_t size, int advice);

/* UCX names its transports only by printing them. */
FILE *fmemopen(void *buffer, size_t size, const char *mode);
int fclose(FILE *stream);
