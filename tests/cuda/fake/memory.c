/* GPU memory is a file that is mapped twice: where the host faults, and where only copies look. */
#include "fake.h"
#include <fcntl.h>
#include <sys/mman.h>

typedef enum { ON_GPU, PINNED, FROM_ANOTHER_PROCESS } Kind;
typedef struct Allocation {
  struct Allocation *next;
  char *address, *bytes;
  size_t size;
  int gpu, file;
  Kind kind;
} Allocation;
typedef union {
  struct { int process, file; size_t size; };
  char opaque[64];
} IpcHandle;

static Allocation *allocations;

static Allocation *holding(const char *address) {
  Allocation *each = allocations;
  while (each && !(each->address <= address && address < each->address + each->size)) each = each->next;
  return each;
}

char *reach(const char *address, size_t size) {
  Allocation *found = holding(address);
  if (!found) return (char *)address;
  size_t offset = address - found->address;
  return offset + size <= found->size ? found->bytes + offset : NULL;
}

bool has_memory(int gpu) {
  for (Allocation *each = allocations; each; each = each->next)
    if (each->gpu == gpu) return true;
  return false;
}

static int map(char **address, size_t size, int gpu, int file, Kind kind) {
  Allocation *made = malloc(sizeof *made);
  *address = mmap(NULL, size, kind == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE, MAP_SHARED, file, 0);
  char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  *made = (Allocation){allocations, *address, bytes, size, gpu, file, kind};
  allocations = made;
  fake_live_allocations++;
  return OK;
}

static int allocate(char **address, size_t size, Kind kind) {
  IN_CONTEXT;
  if (spoils_capture(false)) return CAPTURE_UNSUPPORTED;
  if (!size) return violation(INVALID_VALUE, __func__, "no bytes were asked for");
  size_t used = 0;
  for (Allocation *each = allocations; each; each = each->next)
    used += each->gpu == gpu && each->kind == kind ? each->size : 0;
  if (used + size > GPU_BYTES) return OUT_OF_MEMORY;
  int file = memfd_create("fake GPU memory", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, size)) return OUT_OF_MEMORY;
  fake_allocations++;
  return map(address, size, gpu, file, kind);
}

/* The real driver only "may" wait for the work that uses the memory, so this one never does. */
static int unmap(char *address, Kind kind) {
  IN_CONTEXT;
  if (spoils_capture(false)) return CAPTURE_UNSUPPORTED;
  Allocation *found = holding(address), **link = &allocations;
  if (!found || found->address != address || found->kind != kind)
    return violation(INVALID_VALUE, __func__, "that is no such allocation");
  if (is_in_use(address, found->size)) return violation(OK, __func__, "queued work still uses it");
  while (*link != found) link = &(*link)->next;
  *link = found->next;
  munmap(found->address, found->size);
  munmap(found->bytes, found->size);
  close(found->file);
  free(found);
  fake_live_allocations--;
  return OK;
}

int cuMemAlloc(char **address, size_t size) { return allocate(address, size, ON_GPU); }
int cuMemHostAlloc(char **address, size_t size, unsigned flags) { return allocate(address, size, PINNED); }
int cuMemFree(char *address) { return unmap(address, ON_GPU); }
int cuMemFreeHost(char *address) { return unmap(address, PINNED); }
int cuIpcCloseMemHandle(char *address) { return unmap(address, FROM_ANOTHER_PROCESS); }

int cuIpcGetMemHandle(IpcHandle *handle, char *address) {
  IN_CONTEXT;
  Allocation *found = holding(address);
  if (!found || found->address != address || found->kind != ON_GPU)
    return violation(INVALID_VALUE, __func__, "that is not the start of a cuMemAlloc");
  *handle = (IpcHandle){{getpid(), found->file, found->size}};
  return OK;
}

int cuIpcOpenMemHandle(char **address, IpcHandle handle, unsigned flags) {
  IN_CONTEXT;
  char path[64];
  if (handle.process == getpid()) return violation(INVALID_CONTEXT, __func__, "it is this process's");
  snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
  int file = flags == 1 ? open(path, O_RDWR | O_CLOEXEC) : -1;
  if (file < 0) return violation(INVALID_HANDLE, __func__, "it has been freed, or the flags are wrong");
  return map(address, handle.size, gpu, file, FROM_ANOTHER_PROCESS);
}

int cuPointerGetAttributes(unsigned count, int *attributes, int **values, char *address) {
  enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
  LOCKED;
  Allocation *found = holding(address);
  while (count--) {
    if (attributes[count] == MEMORY_TYPE) *values[count] = !found ? 0 : found->kind == PINNED ? 1 : 2;
    else if (attributes[count] == DEVICE_ORDINAL) *values[count] = found ? found->gpu : -2;
    else return INVALID_VALUE;
  }
  return OK;
}
