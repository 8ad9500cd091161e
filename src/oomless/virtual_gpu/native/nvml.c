// The NVML calls that PyTorch and memory-printing helpers make, so that they see this card and never a real one.
#include <stdio.h>
#include <unistd.h>

#include "inert.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
#define UNSUPPORTED(name) \
  int name(void) { return NOT_SUPPORTED; }

SUCCEEDS(nvmlInit) SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlInitWithFlags) SUCCEEDS(nvmlShutdown)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType) UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)

const char *nvmlErrorString(int error) { return error ? "Not supported by oomless's virtual GPU" : "Success"; }
int nvmlSystemGetCudaDriverVersion(int *out) { return *out = cuda_version(), SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = (unsigned)cards_installed(), SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, const void **out) { return *out = card(), SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, const void **out) { return *out = card(), SUCCESS; }
int nvmlDeviceGetName(void *device, char *out, unsigned room) { return snprintf(out, room, "%s", card()->name), SUCCESS; }

typedef struct {
  unsigned long long total_bytes, free_bytes, used_bytes;
} Memory;

int nvmlDeviceGetMemoryInfo(void *device, Memory *out) {
  size_t free_bytes = ledger_free_bytes();
  *out = (Memory){card()->capacity_bytes, free_bytes, card()->capacity_bytes - free_bytes};
  return SUCCESS;
}

typedef struct {
  unsigned pid;
  unsigned long long used_bytes;
} Process;

int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, Process *out) {
  bool has_room = *count >= 1;
  *count = 1;
  if (!has_room) return INSUFFICIENT_SIZE;
  *out = (Process){(unsigned)getpid(), ledger_process_bytes()};
  return SUCCESS;
}
