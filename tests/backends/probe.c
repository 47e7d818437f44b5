/* A native backend for the tests. Each input comes back as the output "<name>_out", and each request
 * parameter as a response parameter. The parameter "mode" makes it misbehave instead. */
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Handles are opaque, and every argument is passed with the width that Triton declares. */
typedef void *Handle;
#define SERVER(name) Handle TRITONSERVER_##name
#define BACKEND(name) Handle TRITONBACKEND_##name
SERVER(ErrorNew)(int, const char *);
void TRITONSERVER_ErrorDelete(Handle);
BACKEND(ModelName)(Handle, const char **);
BACKEND(RequestIsCancelled)(Handle, bool *);
BACKEND(RequestInputCount)(Handle, uint32_t *);
BACKEND(RequestInputByIndex)(Handle, uint32_t, Handle *);
BACKEND(RequestOutputCount)(Handle, uint32_t *);
BACKEND(RequestOutputName)(Handle, uint32_t, const char **);
BACKEND(RequestParameterCount)(Handle, uint32_t *);
BACKEND(RequestParameter)(Handle, uint32_t, const char **, int *, const void **);
BACKEND(RequestRelease)(Handle, uint32_t);
BACKEND(InputProperties)(Handle, const char **, int *, const int64_t **, uint32_t *, uint64_t *, uint32_t *);
BACKEND(InputBufferForHostPolicy)(Handle, const char *, uint32_t, const void **, uint64_t *, int *, int64_t *);
BACKEND(ResponseFactoryNew)(Handle *, Handle);
BACKEND(ResponseFactoryDelete)(Handle);
BACKEND(ResponseFactorySendFlags)(Handle, uint32_t);
BACKEND(ResponseNewFromFactory)(Handle *, Handle);
BACKEND(ResponseOutput)(Handle, Handle *, const char *, int, const int64_t *, uint32_t);
BACKEND(ResponseSetStringParameter)(Handle, const char *, const char *);
BACKEND(ResponseSetIntParameter)(Handle, const char *, int64_t);
BACKEND(ResponseSetBoolParameter)(Handle, const char *, bool);
BACKEND(ResponseSetDoubleParameter)(Handle, const char *, double);
BACKEND(ResponseSend)(Handle, uint32_t, Handle);
BACKEND(OutputBuffer)(Handle, void **, uint64_t, int *, int64_t *);
enum { FINAL = 1, RELEASE_ALL = 1, BYTES = 13 };

typedef struct {
  Handle request, factory;
  const char *mode;
  int64_t count; /* Responses, milliseconds or an error code, as the mode has it. */
} Work;

/* Read by the tests. */
_Atomic int probe_requests, probe_holding, probe_cancels_seen, probe_may_go;

static void drop(Handle error) {
  if (error) TRITONSERVER_ErrorDelete(error);
}

static bool is(Work *work, const char *mode) { return !strcmp(work->mode, mode); }

static bool is_wanted(Handle request, const char *name) {
  uint32_t count;
  const char *wanted;
  TRITONBACKEND_RequestOutputCount(request, &count);
  while (count--) {
    TRITONBACKEND_RequestOutputName(request, count, &wanted);
    if (!strcmp(wanted, name)) return true;
  }
  return false;
}

static Handle echo_input(Work *work, Handle response, Handle input) {
  const char *name;
  const int64_t *shape, negative = -4, huge[] = {1LL << 62, 4};
  int type, memory = 0;
  uint32_t rank, chunks;
  uint64_t size, part;
  int64_t device = 0;
  char out_name[128], *data;
  Handle output, error;
  TRITONBACKEND_InputProperties(input, &name, &type, &shape, &rank, &size, &chunks);
  snprintf(out_name, sizeof out_name, "%s_out", name);
  if (!is_wanted(work->request, out_name)) return NULL;
  if (is(work, "negative_shape")) shape = &negative, rank = 1;
  if (is(work, "overflowing_shape")) shape = huge, rank = 2, size = 0;
  if (is(work, "short_output")) size -= 1;
  if (is(work, "as_strings")) type = BYTES, shape = &work->count, rank = 1;
  if (is(work, "huge_output")) size = 1ULL << 60;
  if ((error = TRITONBACKEND_ResponseOutput(response, &output, out_name, type, shape, rank))) return error;
  if (is(work, "no_buffer")) return NULL;
  if ((error = TRITONBACKEND_OutputBuffer(output, (void **)&data, size, &memory, &device))) return error;
  for (uint32_t chunk = 0; chunk < chunks && size; chunk++, data += part, size -= part) {
    const void *from;
    TRITONBACKEND_InputBufferForHostPolicy(input, "cpu", chunk, &from, &part, &memory, &device);
    memcpy(data, from, part = part < size ? part : size);
    if (is(work, "address")) TRITONBACKEND_ResponseSetIntParameter(response, name, (int64_t)from);
  }
  return NULL;
}

static void echo_parameters(Handle request, Handle response) {
  uint32_t count;
  TRITONBACKEND_RequestParameterCount(request, &count);
  while (count--) {
    const char *name;
    const void *value;
    int kind;
    TRITONBACKEND_RequestParameter(request, count, &name, &kind, &value);
    if (kind == 0) TRITONBACKEND_ResponseSetStringParameter(response, name, value);
    if (kind == 1) TRITONBACKEND_ResponseSetIntParameter(response, name, *(int64_t *)value);
    if (kind == 2) TRITONBACKEND_ResponseSetBoolParameter(response, name, *(bool *)value);
    if (kind == 3) TRITONBACKEND_ResponseSetDoubleParameter(response, name, *(double *)value);
  }
}

static void send(Handle response, uint32_t flags, Handle error) {
  drop(TRITONBACKEND_ResponseSend(response, flags, error));
  drop(error);
}

static Handle new_response(Work *work) {
  Handle response;
  TRITONBACKEND_ResponseNewFromFactory(&response, work->factory);
  return response;
}

static void echo(Work *work, int64_t index, uint32_t flags) {
  Handle input, error = NULL, response = new_response(work);
  uint32_t count;
  TRITONBACKEND_RequestInputCount(work->request, &count);
  while (count-- && !error) {
    TRITONBACKEND_RequestInputByIndex(work->request, count, &input);
    error = echo_input(work, response, input);
  }
  echo_parameters(work->request, response);
  if (index >= 0) TRITONBACKEND_ResponseSetIntParameter(response, "index", index);
  if (is(work, "release_first")) {
    TRITONBACKEND_RequestRelease(work->request, RELEASE_ALL);
    work->request = NULL;
    usleep(1000 * work->count);
  }
  send(response, flags, error);
}

static bool is_cancelled(Work *work) {
  bool cancelled;
  TRITONBACKEND_RequestIsCancelled(work->request, &cancelled);
  probe_cancels_seen += cancelled;
  return cancelled;
}

static void hold(Work *work, bool heed_cancel) {
  probe_holding++;
  while (!probe_may_go && !(heed_cancel && is_cancelled(work))) usleep(500);
  probe_holding--;
}

static void stream(Work *work) {
  for (int64_t index = 0; index < work->count && !is_cancelled(work); index++) echo(work, index, 0);
  if (is(work, "stream_then_hold")) hold(work, true);
  if (is(work, "stream_then_error")) {
    send(new_response(work), 0, TRITONSERVER_ErrorNew(1, "the stream broke"));
    hold(work, true);
    echo(work, -1, 0);
  }
  if (is(work, "stream_then_empty")) send(new_response(work), FINAL, NULL);
  else TRITONBACKEND_ResponseFactorySendFlags(work->factory, FINAL);
}

static void *serve(void *argument) {
  Work *work = argument;
  if (!strncmp(work->mode, "stream", 6)) {
    stream(work);
  } else if (is(work, "error")) {
    send(new_response(work), FINAL, TRITONSERVER_ErrorNew(work->count, "the probe was told to fail"));
  } else {
    if (is(work, "hold") || is(work, "hold_deaf")) hold(work, is(work, "hold"));
    echo(work, -1, FINAL);
    if (work->request && is(work, "hold_after_final")) hold(work, false);
  }
  if (work->request) TRITONBACKEND_RequestRelease(work->request, RELEASE_ALL);
  TRITONBACKEND_ResponseFactoryDelete(work->factory);
  free((void *)work->mode);
  free(work);
  return NULL;
}

BACKEND(ModelInitialize)(Handle model) {
  const char *name;
  TRITONBACKEND_ModelName(model, &name);
  return strcmp(name, "broken") ? NULL : TRITONSERVER_ErrorNew(3, "the weights are missing");
}

BACKEND(ModelInstanceExecute)(Handle instance, Handle *requests, uint32_t count) {
  for (uint32_t each = 0; each < count; each++) {
    Work *work = calloc(1, sizeof *work);
    const char *name, *mode = "";
    const void *value;
    uint32_t parameters;
    int kind;
    probe_requests++;
    work->request = requests[each];
    TRITONBACKEND_ResponseFactoryNew(&work->factory, work->request);
    TRITONBACKEND_RequestParameterCount(work->request, &parameters);
    while (parameters--) {
      TRITONBACKEND_RequestParameter(work->request, parameters, &name, &kind, &value);
      if (!strcmp(name, "mode")) mode = value;
      if (!strcmp(name, "count")) work->count = *(int64_t *)value;
    }
    work->mode = strdup(mode);
    pthread_t thread;
    if (strstr(mode, "hold") || is(work, "stream_then_error")) {
      pthread_create(&thread, NULL, serve, work);
      pthread_detach(thread);
    } else {
      serve(work);
    }
  }
  return NULL;
}
