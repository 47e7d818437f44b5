/* Streams and events. Every copy starts late, even one of pageable memory, so a missing wait gives
 * wrong bytes. A copy that starts before earlier work on the same bytes has ended is a violation. */
#include "fake.h"
#include <time.h>

enum { COPY_DELAY_MICROSECONDS = 2000 };

/* The work queued up to a moment, on one stream or, with none, on a whole GPU. */
typedef struct { Stream *stream; int gpu; long serial; } Mark;
typedef struct { int gpu; Mark mark; } Event;
typedef struct Work {
  struct Work *next;
  Mark place, after; /* With no stream, it holds up all later work on its GPU. */
  char *target;
  const char *source;
  size_t size;
  void (*function)(void *);
  void *argument;
  bool has_started;
} Work;

static Work *queue;
static long last_serial;
static Stream default_streams[MOST_GPUS] = {{0}, {1}};
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

static Stream *resolve(Stream *stream, int gpu) { return (uintptr_t)stream <= 2 ? &default_streams[gpu] : stream; }

static bool has_passed(Mark mark) {
  for (Work *each = queue; each && each->place.serial <= mark.serial; each = each->next)
    if (each->place.gpu == mark.gpu && (!mark.stream || !each->place.stream || each->place.stream == mark.stream))
      return false;
  return true;
}

static int wait_for(Mark mark) {
  while (!has_passed(mark)) pthread_cond_wait(&progress, &big_lock);
  return OK;
}

static bool overlap(const char *one, size_t size, const char *other, size_t other_size) {
  return size && other_size && one < other + other_size && other < one + size;
}

static bool touches(Work *work, const char *start, size_t size) {
  return overlap(work->target, work->size, start, size) || overlap(work->source, work->size, start, size);
}

bool is_in_use(const char *start, size_t size) {
  for (Work *each = queue; each; each = each->next)
    if (touches(each, start, size)) return true;
  return false;
}

static void check_order(Work *work) {
  for (Work *each = queue; each != work; each = each->next)
    if (touches(each, work->target, work->size) || overlap(each->target, each->size, work->source, work->size))
      violation(OK, __func__, "it overtook earlier work on the same bytes");
}

static void remove_work(Work *work) {
  Work **link = &queue;
  while (*link != work) link = &(*link)->next;
  *link = work->next;
  free(work);
  pthread_cond_broadcast(&progress);
}

static void start_what_may(void);

static void *run(void *argument) {
  Work *work = argument;
  if (work->function) work->function(work->argument);
  else usleep(COPY_DELAY_MICROSECONDS);
  LOCKED;
  if (work->size) memmove(reach(work->target, work->size), reach(work->source, work->size), work->size);
  remove_work(work);
  start_what_may();
  return NULL;
}

static void start_what_may(void) {
  for (Work *each = queue, *next; each; each = next) {
    Mark before = {each->place.stream, each->place.gpu, each->place.serial - 1};
    next = each->next;
    if (each->has_started || !has_passed(each->after) || (before.stream && !has_passed(before))) continue;
    if (each->size || each->function) {
      pthread_t thread;
      check_order(each);
      each->has_started = true;
      pthread_create(&thread, NULL, run, each);
      pthread_detach(thread);
    } else {
      remove_work(each);
    }
  }
}

static int enqueue(Stream *stream, int gpu, Work work) {
  Work **link = &queue;
  while (*link) link = &(*link)->next;
  work.place = (Mark){stream, stream ? stream->gpu : gpu, ++last_serial};
  *(*link = malloc(sizeof work)) = work;
  start_what_may();
  return OK;
}

int cuMemcpyAsync(char *target, const char *source, size_t size, Stream *stream) {
  IN_CONTEXT;
  if (fake_copies_fail) return ILLEGAL_ADDRESS;
  if (!reach(target, size) || !reach(source, size)) return violation(INVALID_VALUE, __func__, "out of bounds");
  return enqueue(resolve(stream, gpu), gpu, (Work){.target = target, .source = source, .size = size});
}

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  IN_CONTEXT;
  return enqueue(resolve(stream, gpu), gpu, (Work){.function = function, .argument = argument});
}

int cuStreamCreate(Stream **stream, unsigned flags) {
  IN_CONTEXT;
  *(*stream = malloc(sizeof **stream)) = (Stream){gpu};
  fake_live_handles++;
  return OK;
}

/* Never freed, since its queued work goes on. */
int cuStreamDestroy(Stream *stream) {
  IN_CONTEXT;
  fake_live_handles--;
  return OK;
}

int cuStreamSynchronize(Stream *stream) {
  IN_CONTEXT;
  stream = resolve(stream, gpu);
  return wait_for((Mark){stream, stream->gpu, last_serial});
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  IN_CONTEXT;
  return enqueue(resolve(stream, gpu), gpu, (Work){.after = event->mark});
}

int cuCtxWaitEvent(Context *context, Event *event) {
  LOCKED;
  return spoils_capture(true) ? CAPTURE_UNSUPPORTED : enqueue(NULL, context->gpu, (Work){.after = event->mark});
}

int cuEventCreate(Event **event, unsigned flags) {
  IN_CONTEXT;
  *(*event = malloc(sizeof **event)) = (Event){gpu};
  fake_live_handles++;
  return OK;
}

int cuEventDestroy(Event *event) {
  IN_CONTEXT;
  free(event);
  fake_live_handles--;
  return OK;
}

static int record(Event *event, Stream *stream, int gpu) {
  if (event->gpu != gpu) return violation(INVALID_HANDLE, __func__, "the event is another context's");
  event->mark = (Mark){stream, gpu, last_serial};
  return OK;
}

int cuEventRecord(Event *event, Stream *stream) {
  IN_CONTEXT;
  stream = resolve(stream, gpu);
  return record(event, stream, stream->gpu);
}

int cuCtxRecordEvent(Context *context, Event *event) {
  LOCKED;
  return spoils_capture(true) ? CAPTURE_UNSUPPORTED : record(event, NULL, context->gpu);
}

int cuEventQuery(Event *event) {
  IN_CONTEXT;
  if (spoils_capture(false)) return CAPTURE_UNSUPPORTED;
  return has_passed(event->mark) ? OK : NOT_READY;
}

int cuEventSynchronize(Event *event) {
  IN_CONTEXT;
  return spoils_capture(false) ? CAPTURE_UNSUPPORTED : wait_for(event->mark);
}
