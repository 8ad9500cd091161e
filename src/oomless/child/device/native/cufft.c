// cuFFT. PyTorch hands it a workspace from its own allocator.
#include "inert.h"

int cufftCreate(int *plan) { return *plan = 1, 0; }
SUCCEEDS(cufftDestroy) SUCCEEDS(cufftSetAutoAllocation) SUCCEEDS(cufftSetStream) SUCCEEDS(cufftSetWorkArea)
LAUNCHES(cufftXtExec)

static bool has_only_small_factors(long long size) {
  for (int factor = 2; factor <= 127; factor++)
    while (size > 1 && size % factor == 0) size /= factor;
  return size == 1;
}

// A bound: one complex copy of the data, or eight where a large prime factor calls for Bluestein's algorithm. An H100
// took none for short rows.
int cufftXtMakePlanMany(int plan, int rank, long long *sizes, long long *in_sizes, long long in_stride, long long in_distance,
                        int in_type, long long *out_sizes, long long out_stride, long long out_distance, int out_type,
                        long long batch, size_t *workspace_bytes, int type) {
  enum { COMPLEX_DOUBLE = 5 };
  size_t bytes = (size_t)batch * (type == COMPLEX_DOUBLE ? 16 : 8), copies = 1;
  for (int axis = 0; axis < rank; axis++) {
    bytes *= (size_t)sizes[axis];
    if (!has_only_small_factors(sizes[axis])) copies = 8;
  }
  return *workspace_bytes = bytes * copies, 0;
}
