/* Devices, their primary contexts, and the look-up of functions. */
#include "fake.h"
#include <dlfcn.h>

_Atomic long fake_violations, fake_allocations, fake_live_allocations, fake_live_handles;
_Atomic int fake_is_capturing, fake_copies_fail;
pthread_mutex_t big_lock = PTHREAD_MUTEX_INITIALIZER;

static Context contexts[MOST_GPUS] = {{0}, {1}};
static __thread Context *stack[16];
static __thread int depth, capture_mode;
static _Atomic bool capture_is_spoiled;

int violation(int result, const char *function, const char *what) {
  fprintf(stderr, "fake CUDA driver: %s: %s\n", function, what);
  fake_violations++;
  return result;
}

int gpu_count(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : MOST_GPUS;
}

int current_gpu(void) { return depth && stack[depth - 1]->references ? stack[depth - 1]->gpu : -1; }

int cuInit(unsigned flags) { return gpu_count() ? OK : NO_DEVICE; }
int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuDeviceGetCount(int *count) { return *count = gpu_count(), OK; }
int cuDeviceTotalMem(size_t *bytes, int device) { return *bytes = GPU_BYTES, OK; }

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpu_count() ? OK : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
  LOCKED;
  (*context = &contexts[device])->references++;
  return OK;
}

int cuDevicePrimaryCtxRelease(int device) {
  LOCKED;
  if (!contexts[device].references) return violation(INVALID_CONTEXT, __func__, "it isn't retained");
  if (!--contexts[device].references && has_memory(device))
    violation(OK, __func__, "the context was destroyed under its memory");
  return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  LOCKED;
  *flags = 0;
  *is_active = contexts[device].references > 0;
  return OK;
}

int cuCtxPushCurrent(Context *context) {
  LOCKED;
  if (!context || !context->references) return violation(INVALID_CONTEXT, __func__, "it is dead");
  if (depth == 16) return violation(INVALID_VALUE, __func__, "pushes are not being popped");
  stack[depth++] = context;
  return OK;
}

int cuCtxPopCurrent(Context **context) {
  if (!depth) return violation(INVALID_CONTEXT, __func__, "nothing was pushed");
  *context = stack[--depth];
  return OK;
}

int cuCtxSetCurrent(Context *context) { return stack[(depth = depth ? depth : 1) - 1] = context, OK; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
  int previous = capture_mode;
  capture_mode = *mode;
  return *mode = previous, OK;
}

/* As an H100 behaves during a capture in the global mode. */
bool spoils_capture(bool even_if_relaxed) {
  enum { RELAXED = 2 };
  bool spoils = fake_is_capturing && (even_if_relaxed || capture_mode != RELAXED);
  if (spoils) capture_is_spoiled = true;
  return spoils;
}

int cuStreamBeginCapture(Stream *stream, int mode) { return capture_is_spoiled = false, fake_is_capturing = true, OK; }

int cuStreamEndCapture(Stream *stream, void **graph) {
  fake_is_capturing = false;
  return capture_is_spoiled ? CAPTURE_INVALIDATED : OK;
}

int cuCtxGetCurrent(Context **context) { return *context = depth ? stack[depth - 1] : NULL, OK; }

int cuGetErrorName(int result, const char **name) {
  *name = result == OUT_OF_MEMORY         ? "CUDA_ERROR_OUT_OF_MEMORY"
          : result == ILLEGAL_ADDRESS     ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : result == CAPTURE_UNSUPPORTED ? "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
                                          : NULL;
  return *name ? OK : INVALID_VALUE;
}

static int succeed(void) { return OK; }

/* FAKE_CUDA_SKIP names a function that then does nothing for the package, which alone asks for
 * the ABI of 12.5 with the legacy stream. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
  const char *skipped = getenv("FAKE_CUDA_SKIP");
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  if (!strcmp(name, "cuGetProcAddress")) *function = cuGetProcAddress_v2;
  if (skipped && !strcmp(name, skipped) && version == 12050 && flags == 1) *function = succeed;
  if (status) *status = !*function;
  return OK;
}
