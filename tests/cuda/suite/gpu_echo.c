/* A native backend that behaves as NVIDIA's GPU ones do: it asks for GPU memory, takes what it gets,
 * and copies "x" to "x_out" on a stream of its own. Response parameters say what it was given. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef void *Handle;
#define BACKEND(name) Handle TRITONBACKEND_##name
Handle TRITONSERVER_ErrorNew(int, const char *);
void TRITONSERVER_ErrorDelete(Handle);
Handle TRITONSERVER_BufferAttributesCudaIpcHandle(Handle, unsigned char **);
Handle TRITONSERVER_BufferAttributesMemoryType(Handle, int *);
BACKEND(RequestInput)(Handle, const char *, Handle *);
BACKEND(RequestId)(Handle, const char **);
BACKEND(RequestOutputBufferProperties)(Handle, const char *, size_t *, int *, int64_t *);
BACKEND(RequestRelease)(Handle, uint32_t);
BACKEND(InputProperties)(Handle, const char **, int *, const int64_t **, uint32_t *, uint64_t *, uint32_t *);
BACKEND(InputBufferAttributes)(Handle, uint32_t, const void **, Handle *);
BACKEND(ResponseNew)(Handle *, Handle);
BACKEND(ResponseOutput)(Handle, Handle *, const char *, int, const int64_t *, uint32_t);
BACKEND(ResponseSetIntParameter)(Handle, const char *, int64_t);
BACKEND(ResponseSetStringParameter)(Handle, const char *, const char *);
BACKEND(ResponseSend)(Handle, uint32_t, Handle);
BACKEND(OutputBuffer)(Handle, void **, uint64_t, int *, int64_t *);
BACKEND(OutputBufferAttributes)(Handle, Handle *);
enum { GPU = 2, FINAL = 1, RELEASE_ALL = 1 };

/* Every argument here is a pointer or as wide as one. */
static int (*driver(const char *name))(Handle, Handle, Handle, Handle) {
  int (*find)(const char *, void *, int, uint64_t, void *) =
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2");
  void *function;
  find(name, &function, 12000, 0, NULL);
  return function;
}

static void report_handle(Handle response, const char *name, Handle attributes) {
  unsigned char *handle;
  char text[129] = "";
  TRITONSERVER_BufferAttributesCudaIpcHandle(attributes, &handle);
  for (int index = 0; handle && index < 64; index++) sprintf(text + 2 * index, "%02x", handle[index]);
  TRITONBACKEND_ResponseSetStringParameter(response, name, text);
}

static Handle echo(Handle request, Handle response, Handle stream) {
  Handle input, output, attributes, error;
  const int64_t *shape;
  const void *source;
  void *target;
  int type, memory;
  int64_t device = 0;
  uint32_t rank;
  const char *id;
  uint64_t size;
  TRITONBACKEND_RequestInput(request, "x", &input);
  TRITONBACKEND_InputProperties(input, NULL, &type, &shape, &rank, &size, NULL);
  if (size) {
    TRITONBACKEND_InputBufferAttributes(input, 0, &source, &attributes);
    TRITONSERVER_BufferAttributesMemoryType(attributes, &memory);
    TRITONBACKEND_ResponseSetIntParameter(response, "input_memory", memory);
    TRITONBACKEND_ResponseSetIntParameter(response, "input_address", (int64_t)source);
    report_handle(response, "input_handle", attributes);
  }

  memory = GPU;
  TRITONBACKEND_RequestOutputBufferProperties(request, "x_out", &size, &memory, &device);
  TRITONBACKEND_ResponseSetIntParameter(response, "promised_memory", memory);
  memory = GPU, device = 0;
  TRITONBACKEND_ResponseOutput(response, &output, "x_out", type, shape, rank);
  if ((error = TRITONBACKEND_OutputBuffer(output, &target, size, &memory, &device))) return error;
  TRITONBACKEND_OutputBufferAttributes(output, &attributes);
  TRITONBACKEND_ResponseSetIntParameter(response, "output_memory", memory);
  TRITONBACKEND_ResponseSetIntParameter(response, "output_address", (int64_t)target);
  report_handle(response, "output_handle", attributes);

  /* With this request id, it fails while its copy is still queued. */
  TRITONBACKEND_RequestId(request, &id);
  bool fails = !strcmp(id, "fail");
  if (fails) driver("cuLaunchHostFunc")(stream, usleep, (Handle)100000, 0);
  if (size) driver("cuMemcpyAsync")(target, (Handle)source, (Handle)size, stream);
  if (fails) return TRITONSERVER_ErrorNew(1, "the backend gave up");
  driver("cuStreamSynchronize")(stream, 0, 0, 0);
  return NULL;
}

BACKEND(ModelInstanceExecute)(Handle instance, Handle *requests, uint32_t count) {
  Handle context, stream, response, error;
  driver("cuDevicePrimaryCtxRetain")(&context, 0, 0, 0);
  driver("cuCtxPushCurrent")(context, 0, 0, 0);
  for (uint32_t each = 0; each < count; each++) {
    driver("cuStreamCreate")(&stream, (Handle)1, 0, 0);
    TRITONBACKEND_ResponseNew(&response, requests[each]);
    error = echo(requests[each], response, stream);
    driver("cuStreamDestroy")(stream, 0, 0, 0);
    TRITONBACKEND_ResponseSend(response, FINAL, error);
    if (error) TRITONSERVER_ErrorDelete(error);
    TRITONBACKEND_RequestRelease(requests[each], RELEASE_ALL);
  }
  driver("cuCtxPopCurrent")(&context, 0, 0, 0);
  driver("cuDevicePrimaryCtxRelease")(0, 0, 0, 0);
  return NULL;
}
