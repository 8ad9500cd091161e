// NVRTC compiles some of PyTorch's kernels at their first use, which needs no card.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "virtual_gpu.h"

// The way into the driver's private calls. NVRTC only looks for a cache there, and does without. So does the profiler,
// without CUPTI. Any other caller carries a CUDA runtime of its own, and would allocate unseen.
int cuGetExportTable(const void **table, const void *id) {
  Dl_info caller;
  const char *library = dladdr(__builtin_return_address(0), &caller) ? caller.dli_fname : "";
  if (!strstr(library, "libnvrtc") && !strstr(library, "libcupti"))
    report_unmodelled("cuGetExportTable (a library with a CUDA runtime of its own, such as CuPy, JAX or ONNX Runtime)");
  return 801;
}
