/* What the fake's parts share. It is a libcuda.so.1 that needs no GPU. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_GPUS = 2, GPU_BYTES = 1 << 30 };
enum {
  OK, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201,
  INVALID_HANDLE = 400, NOT_READY = 600, ILLEGAL_ADDRESS = 700, CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED
};

typedef struct { int gpu, references; } Context;
typedef struct { int gpu; } Stream;

/* Read by the tests. */
extern _Atomic long fake_violations, fake_allocations, fake_live_allocations, fake_live_handles;
/* Set by the tests. */
extern _Atomic int fake_is_capturing, fake_copies_fail;

extern pthread_mutex_t big_lock;
static inline void unlock_big(int *unused) { pthread_mutex_unlock(&big_lock); }
#define LOCKED __attribute__((cleanup(unlock_big))) int locked = pthread_mutex_lock(&big_lock)
#define IN_CONTEXT \
  LOCKED; \
  int gpu = current_gpu(); \
  if (gpu < 0) return violation(INVALID_CONTEXT, __func__, "no live context is current")

int violation(int result, const char *function, const char *what);
int current_gpu(void);
int gpu_count(void);
bool is_in_use(const char *start, size_t size);
bool spoils_capture(bool even_if_relaxed);
bool has_memory(int gpu);
/* Where the host can reach those bytes, or NULL if they leave their allocation. */
char *reach(const char *address, size_t size);

int cuDevicePrimaryCtxRetain(Context **, int), cuCtxPushCurrent(Context *), cuCtxPopCurrent(Context **);
int cuMemAlloc(char **, size_t), cuMemFree(char *), cuMemHostAlloc(char **, size_t, unsigned);
int cuMemFreeHost(char *), cuMemcpyAsync(char *, const char *, size_t, Stream *);
int cuStreamCreate(Stream **, unsigned), cuStreamDestroy(Stream *), cuStreamSynchronize(Stream *);
