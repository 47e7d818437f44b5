/* A native backend for iterative sequences. Each execution sends one number of a countdown from the
 * request's parameter "from", and hands the request back to Triton until that number is zero. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef void *Handle;
#define BACKEND(name) Handle TRITONBACKEND_##name
BACKEND(RequestCorrelationId)(Handle, uint64_t *);
BACKEND(RequestFlags)(Handle, uint32_t *);
BACKEND(RequestIsCancelled)(Handle, bool *);
BACKEND(RequestParameter)(Handle, uint32_t, const char **, int *, const void **);
BACKEND(RequestRelease)(Handle, uint32_t);
BACKEND(ResponseNew)(Handle *, Handle);
BACKEND(ResponseSetIntParameter)(Handle, const char *, int64_t);
BACKEND(ResponseSend)(Handle, uint32_t, Handle);
enum { FINAL = 1, START = 1, RELEASE_ALL = 1, RESCHEDULE = 2, MOST_SEQUENCES = 4096 };

static int64_t left[MOST_SEQUENCES];

BACKEND(ModelInstanceExecute)(Handle instance, Handle *requests, uint32_t count) {
  for (uint32_t each = 0; each < count; each++) {
    Handle request = requests[each], response;
    uint64_t id;
    uint32_t flags;
    bool cancelled;
    TRITONBACKEND_RequestCorrelationId(request, &id);
    TRITONBACKEND_RequestFlags(request, &flags);
    int64_t *number = &left[id % MOST_SEQUENCES];
    if (flags & START) {
      const char *name;
      const void *value;
      int kind;
      TRITONBACKEND_RequestParameter(request, 0, &name, &kind, &value);
      memcpy(number, value, sizeof *number);
    }
    bool is_last = --*number == 0;
    TRITONBACKEND_ResponseNew(&response, request);
    TRITONBACKEND_ResponseSetIntParameter(response, "left", *number);
    TRITONBACKEND_ResponseSetIntParameter(response, "batch", count);
    TRITONBACKEND_ResponseSend(response, is_last ? FINAL : 0, NULL);
    /* Triton frees the slot of a cancelled request only if it comes back. */
    TRITONBACKEND_RequestIsCancelled(request, &cancelled);
    TRITONBACKEND_RequestRelease(request, is_last && !cancelled ? RELEASE_ALL : RESCHEDULE);
  }
  return NULL;
}
