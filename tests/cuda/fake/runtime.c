/* The few functions of the CUDA runtime that Triton's core calls. Being preloaded, they come before
 * the real runtime's, so the real core sees the fake's GPUs and makes KIND_GPU instances. */
#include "fake.h"

static __thread int device;

/* As in the real runtime, the first such call creates the context, and it is never released. */
static void enter(void) {
  static Context *retained[MOST_GPUS];
  if (!retained[device]) cuDevicePrimaryCtxRetain(&retained[device], device);
  cuCtxPushCurrent(retained[device]);
}

static int leave(int result) {
  Context *context;
  cuCtxPopCurrent(&context);
  return result;
}

#define THROUGH_DRIVER(call) { return enter(), leave(call); }

int cudaGetDeviceCount(int *count) { return (*count = gpu_count()) ? OK : NO_DEVICE; }
int cudaGetDevice(int *current) { return *current = device, OK; }
int cudaSetDevice(int chosen) THROUGH_DRIVER((device = chosen, OK))
int cudaMemGetInfo(size_t *available, size_t *total) THROUGH_DRIVER((*available = *total = GPU_BYTES, OK))
int cudaMalloc(char **address, size_t size) THROUGH_DRIVER(cuMemAlloc(address, size))
int cudaFree(char *address) THROUGH_DRIVER(address ? cuMemFree(address) : OK)
int cudaHostAlloc(char **address, size_t size, unsigned flags)
    THROUGH_DRIVER(size ? cuMemHostAlloc(address, size, flags) : (*address = NULL, OK))
int cudaFreeHost(char *address) THROUGH_DRIVER(address ? cuMemFreeHost(address) : OK)
int cudaStreamCreate(Stream **stream) THROUGH_DRIVER(cuStreamCreate(stream, 0))
int cudaStreamDestroy(Stream *stream) THROUGH_DRIVER(cuStreamDestroy(stream))
int cudaStreamSynchronize(Stream *stream) THROUGH_DRIVER(cuStreamSynchronize(stream))
int cudaStreamGetFlags(Stream *stream, unsigned *flags) { return *flags = 0, OK; }
int cudaMemcpyAsync(char *target, const char *source, size_t size, int kind, Stream *stream)
    THROUGH_DRIVER(cuMemcpyAsync(target, source, size, stream))

/* The core reads the compute capability, at these places in CUDA 12's cudaDeviceProp. */
int cudaGetDeviceProperties_v2(int *properties, int chosen) {
  enum { SIZE = 1032, MAJOR = 360 };
  memset(properties, 0, SIZE);
  properties[MAJOR / sizeof(int)] = 9;
  return OK;
}
