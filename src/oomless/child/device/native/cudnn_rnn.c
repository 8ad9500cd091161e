// cuDNN's RNNs. PyTorch asks where each weight lies in one flat buffer, and how much room a pass needs.
#include <stdlib.h>

#include "inert.h"

enum { DOUBLE = 1, HALF = 2, BFLOAT16 = 9, LSTM = 2, GRU = 3, TRAINING = 1, STANDARD = 0, MOST_DIMENSIONS = 8 };

typedef struct {
  int type, rank, sizes[MOST_DIMENSIONS];
} Tensor;
typedef struct {
  float share;
} Dropout;
typedef struct {
  size_t tokens, padded_tokens, batch;
} Sequences;
typedef struct {
  int algorithm, cell, type;
  bool drops;
  size_t gates, biases, directions, inputs, hidden, outputs, layers, element_bytes;
} Network;

#define DESCRIPTOR(name, Record)                                                                \
  int cudnnCreate##name##Descriptor(Record **out) { return (*out = calloc(1, sizeof **out)) ? 0 : 4000; } \
  int cudnnDestroy##name##Descriptor(Record *record) { return free(record), 0; }
DESCRIPTOR(Tensor, Tensor) DESCRIPTOR(Dropout, Dropout) DESCRIPTOR(RNNData, Sequences) DESCRIPTOR(RNN, Network)

SUCCEEDS(cudnnSetTensorNdDescriptor)  // PyTorch reads back only those that cudnnGetRNNWeightParams fills in
LAUNCHES(cudnnRNNForward) LAUNCHES(cudnnRNNBackwardData_v8) LAUNCHES(cudnnRNNBackwardWeights_v8)

int cudnnGetTensorNdDescriptor(const Tensor *tensor, int room, int *type, int *rank, int *sizes, int *strides) {
  *type = tensor->type;
  *rank = tensor->rank;
  for (int axis = (room < *rank ? room : *rank) - 1, stride = 1; axis >= 0; stride *= sizes[axis--]) {
    sizes[axis] = tensor->sizes[axis];
    strides[axis] = stride;
  }
  return 0;
}

// A random generator's 48 bytes, for 1,024 threads on each processor.
int cudnnDropoutGetStatesSize(void *handle, size_t *bytes) { return *bytes = (size_t)card()->processors * 1024 * 48, 0; }
int cudnnSetDropoutDescriptor(Dropout *dropout, void *handle, float share) { return dropout->share = share, 0; }
int cudnnRestoreDropoutDescriptor(Dropout *dropout, void *handle, float share) { return dropout->share = share, 0; }

int cudnnSetRNNDataDescriptor(Sequences *sequences, int type, int layout, int longest, int batch, int width,
                              const int *lengths) {
  *sequences = (Sequences){.batch = batch, .padded_tokens = (size_t)longest * (size_t)batch};
  for (int row = 0; row < batch; row++) sequences->tokens += lengths[row];
  return 0;
}

int cudnnSetRNNDescriptor_v8(Network *out, int algorithm, int cell, int bias_mode, int is_bidirectional, int input_mode,
                             int type, int precision, int math, int inputs, int hidden, int projected, int layers,
                             const Dropout *dropout) {
  *out = (Network){
      .algorithm = algorithm,
      .cell = cell,
      .type = type,
      .drops = dropout && dropout->share > 0,
      .gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1,
      .biases = bias_mode ? 2 : 0,
      .directions = is_bidirectional ? 2 : 1,
      .inputs = inputs,
      .hidden = hidden,
      .outputs = projected ? projected : hidden,
      .layers = layers,
      .element_bytes = type == DOUBLE ? 8 : type == HALF || type == BFLOAT16 ? 2 : 4,
  };
  return 0;
}

// ---- The flat buffer holds every matrix, and then every bias. A "cell" is one layer in one direction.

static size_t matrices_in_a_cell(const Network *net) { return 2 * net->gates + (net->outputs != net->hidden); }

// The gates' input matrices come first, then their recurrent ones, then the projection.
static Tensor matrix(const Network *net, size_t cell, size_t which) {
  size_t inputs = cell < net->directions ? net->inputs : net->outputs * net->directions;
  if (which == 2 * net->gates) return (Tensor){net->type, 3, {1, net->outputs, net->hidden}};
  return (Tensor){net->type, 3, {1, net->hidden, which < net->gates ? inputs : net->outputs}};
}

static size_t elements_before_matrix(const Network *net, size_t cell, size_t which) {
  size_t elements = 0, each = matrices_in_a_cell(net);
  for (size_t at = 0; at < cell * each + which; at++) {
    Tensor earlier = matrix(net, at / each, at % each);
    elements += (size_t)earlier.sizes[1] * (size_t)earlier.sizes[2];
  }
  return elements;
}

static size_t elements_before_bias(const Network *net, size_t cell, size_t which) {
  return elements_before_matrix(net, net->layers * net->directions, 0) + (cell * net->biases * net->gates + which) * net->hidden;
}

int cudnnGetRNNWeightSpaceSize(void *handle, const Network *net, size_t *bytes) {
  return *bytes = elements_before_bias(net, net->layers * net->directions, 0) * net->element_bytes, 0;
}

int cudnnGetRNNWeightParams(void *handle, const Network *net, int cell, size_t bytes, char *buffer, int which,
                            Tensor *weight, void **weight_at, Tensor *bias, void **bias_at) {
  bool has_bias = (size_t)which < net->biases * net->gates;
  if (weight) *weight = matrix(net, cell, which);
  if (weight_at) *weight_at = buffer + elements_before_matrix(net, cell, which) * net->element_bytes;
  if (bias) *bias = (Tensor){net->type, has_bias ? 3 : 0, {1, net->hidden, 1}};
  if (bias_at) *bias_at = has_bias ? buffer + elements_before_bias(net, cell, which) * net->element_bytes : NULL;
  return 0;
}

// ---- The room for a pass, from what cuDNN 9.19 asked for on an H100: see benchmarks/real_card.

// Each cell's gates and state, what passes between layers, and dropout's masks in bits. This one is exact.
static size_t reserve(const Network *net, const Sequences *sequences) {
  size_t kept = (net->cell == LSTM ? 5 : net->cell == GRU ? 6 : 1) * net->hidden;
  size_t projected = net->outputs != net->hidden ? net->hidden + net->outputs : 0;
  size_t between = (net->layers - 1) * net->directions * net->hidden;
  size_t mask_bytes = net->drops * net->directions * between * sequences->padded_tokens / 8;
  return (net->layers * net->directions * (kept + projected) + between) * sequences->tokens * net->element_bytes + mask_bytes;
}

// The kernels that keep the weights on the chip need a workspace of several times the usual. cuDNN takes them for a
// small state, and PyTorch asks for them for some networks in float16.
static bool is_persistent(const Network *net) {
  return net->algorithm != STANDARD || (net->hidden <= (net->gates > 1 ? 128 : 384) && net->outputs == net->hidden);
}

static size_t larger(size_t one, size_t other) { return one > other ? one : other; }

// An estimate. It grows with one layer, since the layers take turns: its gates, its outputs and copies of its inputs.
static size_t workspace_for_a_token(const Network *net, bool is_training, bool is_ragged) {
  size_t states = net->directions * net->hidden, inputs = net->directions * net->inputs;
  size_t is_deep = net->layers > 1, turned = net->directions > 1 ? 2 : 0;
  size_t forward = (net->gates + 1 + turned + net->drops) * states + inputs;
  if (is_ragged) return forward;
  if (is_persistent(net))
    return (net->gates + turned + is_deep) * states + (net->gates > 1 ? 16 : 12) * net->hidden + (is_training ? 3 : 1) * inputs;
  size_t backward = (3 + turned + is_deep) * states + 2 * inputs + larger(is_deep ? 0 : states / net->directions, inputs);
  return larger(forward, is_training * backward);
}

size_t oomless_rnn_workspace_bytes;  // the largest, read from Python

int cudnnGetRNNTempSpaceSizes(void *handle, const Network *net, int mode, const Sequences *sequences,
                              size_t *workspace_bytes, size_t *reserve_bytes) {
  size_t cells = net->layers * net->directions;
  size_t each = workspace_for_a_token(net, mode == TRAINING, sequences->tokens < sequences->padded_tokens);
  cudnnGetRNNWeightSpaceSize(handle, net, workspace_bytes);
  *workspace_bytes += cells * 8 * MIB + (sequences->tokens * each + cells * 10 * sequences->batch * net->hidden) * net->element_bytes;
  oomless_rnn_workspace_bytes = larger(oomless_rnn_workspace_bytes, *workspace_bytes);
  if (reserve_bytes) *reserve_bytes = mode == TRAINING ? reserve(net, sequences) : 0;
  return 0;
}
