// A stand-in for the CUDA runtime, the driver, cuBLAS and NVML that keeps the books on memory and runs no kernel.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The signatures are NVIDIA's, and a card that computes nothing has no use for most of their arguments.
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define INTERNAL __attribute__((visibility("hidden")))
#define MIB ((size_t)1 << 20)
#define PAGE_BYTES (2 * MIB)  // the driver's unit of allocation

// card.c: the card that the environment describes.
typedef struct {
  const char *name;
  size_t capacity_bytes, context_bytes, occupied_bytes;
  int sm, processors;  // sm is 75 for compute capability 7.5
} Card;
INTERNAL const Card *card(void);
INTERNAL int card_attribute(int which);
INTERNAL int cards_visible(void);
INTERNAL int cards_installed(void);
INTERNAL int cuda_version(void);

// ledger.c: addresses and bytes are kept apart, because expandable segments take them apart.
INTERNAL uintptr_t ledger_reserve(size_t bytes);  // 0 if there are no addresses left
INTERNAL size_t ledger_release(uintptr_t start);  // the size of the range, or 0
INTERNAL bool ledger_charge(size_t bytes);
INTERNAL void ledger_refund(size_t bytes);
INTERNAL size_t ledger_free_bytes(void);
INTERNAL size_t ledger_process_bytes(void);
INTERNAL bool on_card(const void *pointer);

// runtime.c
INTERNAL int runtime_fails(int error);
INTERNAL int launch(void);
INTERNAL void *new_handle(void);

// unmodelled.c: names a call in the report.
INTERNAL void report_unmodelled(const char *call);
