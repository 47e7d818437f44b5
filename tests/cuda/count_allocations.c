/* Preloaded, it counts the process's large allocations, whoever makes them. */
#define _GNU_SOURCE
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
_Atomic long large_allocations;

static size_t counted(size_t size) { return large_allocations += size >= 50000, size; }

void *malloc(size_t size) { return __libc_malloc(counted(size)); }
void *calloc(size_t count, size_t size) { return __libc_calloc(1, counted(count * size)); }

int posix_memalign(void **result, size_t alignment, size_t size) {
  return (*result = __libc_memalign(alignment, counted(size))) ? 0 : 12;
}

void *mmap64(void *address, size_t size, int protection, int flags, int file, long offset) {
  return (void *)syscall(SYS_mmap, address, counted(size), protection, flags, file, offset);
}

void *mmap(void *, size_t, int, int, int, long) __attribute__((alias("mmap64")));
