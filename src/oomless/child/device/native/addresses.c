// Which of this process's addresses on the cards are taken.
#include <stdlib.h>
#include <string.h>

#include "virtual_gpu.h"

// No memory stands behind these addresses, so `ulimit -v` is no obstacle. Linux maps nothing of its own between them:
// under `ulimit -s unlimited` it goes down from 0x1555..., and in its legacy layout up from 0x2aaa....
#define FLOOR ((uintptr_t)0x160000000000)
#define CEILING ((uintptr_t)0x2a0000000000)

typedef struct {
  uintptr_t start;
  size_t bytes;
  int device;
} Range;

static Range *ranges;  // by descending address
static size_t range_count, range_room;

bool on_card(const void *pointer) { return (uintptr_t)pointer >= FLOOR && (uintptr_t)pointer < CEILING; }

static bool make_room(void) {
  if (range_count < range_room) return true;
  Range *larger = realloc(ranges, (2 * range_room + 256) * sizeof *ranges);
  if (!larger) return false;
  ranges = larger;
  range_room = 2 * range_room + 256;
  return true;
}

// Takes the highest gap that is wide enough: real drivers mostly hand out descending addresses, and PyTorch's
// allocator breaks ties by address.
uintptr_t ledger_reserve(size_t bytes) {
  lock_process();
  uintptr_t top = CEILING, start = 0;
  size_t at = 0;
  for (; at < range_count && top - (ranges[at].start + ranges[at].bytes) < bytes; at++) top = ranges[at].start;
  if (top - FLOOR >= bytes && make_room()) {
    memmove(ranges + at + 1, ranges + at, (range_count++ - at) * sizeof *ranges);
    start = top - bytes;
    ranges[at] = (Range){start, bytes, current_device()};
  }
  unlock_process();
  return start;
}

size_t ledger_release(uintptr_t start) {
  size_t bytes = 0;
  lock_process();
  for (size_t at = 0; at < range_count && !bytes; at++) {
    if (ranges[at].start != start) continue;
    bytes = ranges[at].bytes;
    memmove(ranges + at, ranges + at + 1, (--range_count - at) * sizeof *ranges);
  }
  unlock_process();
  return bytes;
}

int device_at(const void *pointer) {
  int device = -1;
  lock_process();
  for (size_t at = 0; at < range_count && device < 0; at++)
    if ((uintptr_t)pointer - ranges[at].start < ranges[at].bytes) device = ranges[at].device;
  unlock_process();
  return device;
}
