/* As much of libcuda.so.1 as comfy-aimdo calls, on the CPU. fake_driver.py builds it.
 *
 * Device addresses and sizes are MAGNIFIED times the real ones, but for copies, whose addresses come from tensors.
 * Work is done at once. Its order goes into a journal, as Python must not run (and collect garbage) inside aimdo.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t u64;

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_SUPPORTED = 801, UNKNOWN = 999 };
enum { PER_THREAD_STREAM = 2 };
enum { POISON = 0xFF }; /* not a number, in every float type */

/* ---- What the tests set and read */

u64 capacity;         /* what the device says that it has */
u64 limit;            /* what it will give: the rest is other programs' */
u64 used;
u64 calls;            /* so far, of those that can fail */
u64 failing_call;     /* the number of the one that does; 0 for none */
u64 keeps_journal;

enum Kind { SYNCHRONIZE, RESERVE, MAP, UNMAP, COPY, RECORD, AWAIT, UNREGISTER };
typedef struct { u64 kind, address, size, source, stream; } Entry;
Entry journal[1 << 16];
u64 journal_length;

static int note(Entry entry) {
    if (!keeps_journal) return SUCCESS;
    if (journal_length == sizeof journal / sizeof *journal) abort();
    journal[journal_length++] = entry;
    return SUCCESS;
}

static int fails(void) { return ++calls == failing_call; }

/* ---- The device */

int cuInit(unsigned flags) { return SUCCESS; }
int cuGetErrorString(int error, const char **text) { *text = "simulated"; return SUCCESS; }
int cuCtxGetDevice(int *device) { *device = 0; return SUCCESS; }
int cuCtxSynchronize(void) { return note((Entry){SYNCHRONIZE}); }
int cuDeviceGet(int *device, int index) { *device = index; return SUCCESS; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return SUCCESS; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "CPU"); return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0, 16); return SUCCESS; }
int cuDeviceTotalMem(u64 *size, int device) { *size = capacity; return SUCCESS; }

/* aimdo asks only every two seconds, so an answer that showed `limit` would make tests depend on the time. */
int cuMemGetInfo(u64 *available, u64 *total) {
    *available = capacity - used;
    *total = capacity;
    return SUCCESS;
}

/* ---- Its memory. What is not mapped stays readable, so that a stale read is a wrong value and not a crash. */

static void *fresh_pages(u64 address, u64 size, int flags) {
    return mmap((void *)address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

static int poison(enum Kind kind, u64 address, u64 size) {
    memset((void *)(address / MAGNIFIED), POISON, size / MAGNIFIED);
    return note((Entry){kind, address / MAGNIFIED, size / MAGNIFIED});
}

int cuMemAddressReserve(u64 *address, u64 size, u64 alignment, u64 wanted, u64 flags) {
    void *pages = fails() ? MAP_FAILED : fresh_pages(0, size / MAGNIFIED, 0);
    if (pages == MAP_FAILED) return OUT_OF_MEMORY;
    *address = (u64)pages * MAGNIFIED;
    return note((Entry){RESERVE, (u64)pages, size / MAGNIFIED});
}

/* The addresses are never given out again, so that a stale one stays stale. */
int cuMemAddressFree(u64 address, u64 size) {
    fresh_pages(address / MAGNIFIED, size / MAGNIFIED, MAP_FIXED);
    return SUCCESS;
}

int cuMemCreate(u64 *handle, u64 size, void *properties, u64 flags) {
    if (fails()) return UNKNOWN; /* aimdo would try again after OUT_OF_MEMORY */
    if (used + size > limit) return OUT_OF_MEMORY;
    used += size;
    *handle = size;
    return SUCCESS;
}

int cuMemRelease(u64 handle) { used -= handle; return SUCCESS; }
int cuMemMap(u64 address, u64 size, u64 offset, u64 handle, u64 flags) { return poison(MAP, address, size); }
int cuMemUnmap(u64 address, u64 size) { return poison(UNMAP, address, size); }
int cuMemSetAccess(u64 address, u64 size, void *access, u64 count) { return SUCCESS; }

/* ---- The host's memory, and copies */

int cuMemAllocHost(void **address, u64 size) { *address = malloc(size); return SUCCESS; }
int cuMemFreeHost(void *address) { free(address); return SUCCESS; }
int cuMemHostRegister(u64 address, u64 size, unsigned flags) { return SUCCESS; }
int cuMemHostUnregister(u64 address) { return note((Entry){UNREGISTER, address}); }

int cuMemcpyHtoDAsync(u64 target, u64 source, u64 size, u64 stream) {
    if (fails()) return UNKNOWN;
    memcpy((void *)target, (void *)source, size);
    return note((Entry){COPY, target, size, source, stream});
}

int cuMemcpyDtoHAsync(u64 target, u64 source, u64 size, u64 stream) { return NOT_SUPPORTED; }

int cuEventCreate(u64 *event, unsigned flags) { static u64 count; *event = ++count; return SUCCESS; }
int cuEventDestroy(u64 event) { return SUCCESS; }
int cuEventRecord(u64 event, u64 stream) { return note((Entry){RECORD, event, .stream = stream}); }
int cuEventSynchronize(u64 event) { return note((Entry){AWAIT, event}); }

/* ---- Only torch would call these. aimdo overwrites their first instructions, so they need a few. */

#define HOOKED(name) int name(u64 a, u64 b, u64 c) { volatile u64 padding[] = {a, b, c}; return NOT_SUPPORTED; }
HOOKED(cuMemAlloc)
HOOKED(cuMemFree)
HOOKED(cuMemAllocAsync)
HOOKED(cuMemFreeAsync)
HOOKED(cuMemAllocAsync_ptsz)
HOOKED(cuMemFreeAsync_ptsz)

int cuGetProcAddress(const char *name, void **function, int version, u64 flags, void *status) {
    char symbol[100];
    Dl_info self;
    snprintf(symbol, sizeof symbol, "%s%s", name, flags == PER_THREAD_STREAM ? "_ptsz" : "");
    dladdr(journal, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), symbol);
    return *function ? SUCCESS : NOT_FOUND;
}
