/* The C API, which is the same for every model that onnxc compiles into a library.
 *
 * No function exits, prints, touches signals or leaves the floating-point mode changed. One that
 * fails changes no weight or state. An instance is for one thread at a time; different instances
 * share nothing. */
#ifndef ONNXC_H
#define ONNXC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define ONNXC_API_VERSION 2

/** A compiled model. Library NAME exports one as `NAME_model`; a shared one also as `onnxc_model`.
 */
typedef struct onnxc_descriptor onnxc_descriptor;
/** One set of weights and optimizer state. */
typedef struct onnxc_instance onnxc_instance;

typedef enum onnxc_status {
  ONNXC_OK,
  ONNXC_BAD_ARGUMENT, /**< A buffer's size, a name, or a call that the model does not support. */
  ONNXC_BAD_VALUE,    /**< A label or index out of range, or an input or loss that is not finite. */
  ONNXC_BAD_FILE,
  ONNXC_UNSUPPORTED_CPU,
  ONNXC_OUT_OF_RESOURCES
} onnxc_status;

/** The ONNXC_API_VERSION that the library was built with. */
int onnxc_api_version(void);
/** The error message of this thread's latest failed call. */
const char* onnxc_last_error(void);

/* ---- Describing a model ---------------------------------------------------------------------- */

typedef enum onnxc_role {
  ONNXC_INPUT,
  ONNXC_TARGET,
  ONNXC_OUTPUT,
  ONNXC_PARAMETER,
  ONNXC_FROZEN,
  ONNXC_STATISTIC,
  ONNXC_OPTIMIZER_STATE,
  ONNXC_HYPERPARAMETER,
  ONNXC_GRADIENT
} onnxc_role;

/** Whatever the ONNX file declares, buffers hold float, int64_t, or a byte for each bool. */
typedef enum onnxc_type { ONNXC_FLOAT32, ONNXC_INT64, ONNXC_BOOL } onnxc_type;

typedef struct onnxc_tensor {
  const char* name;
  const int64_t* shape; /**< For inputs, targets and outputs, the first size is the batch. */
  size_t rank;
  size_t bytes;
  onnxc_type type;
} onnxc_tensor;

/** The maximum number of rows in a call; 0 if the model has no batch axis. */
int64_t onnxc_batch(const onnxc_descriptor* model);
size_t onnxc_memory_bytes(const onnxc_descriptor* model);
size_t onnxc_tensor_count(const onnxc_descriptor* model, onnxc_role role);
onnxc_status onnxc_describe(const onnxc_descriptor* model, onnxc_role role, size_t index,
                            onnxc_tensor* tensor);
/** The axis of an input, target or output that `onnxc_set_length` shortens; 0 if it has none. */
size_t onnxc_length_axis(const onnxc_descriptor* model, onnxc_role role, const char* name);

/* ---- Instances ------------------------------------------------------------------------------- */

#define ONNXC_ALL_CORES (-1)

/** A null pointer is equivalent to all zeros. */
typedef struct onnxc_options {
  int64_t threads; /**< Including the caller's. With 0 or 1 the library starts none. */
  int64_t seed;
  void* memory; /**< Null, or `onnxc_memory_bytes` at a multiple of 64, to hold all tensors. */
  size_t memory_bytes;
} onnxc_options;

onnxc_status onnxc_create(const onnxc_descriptor* model, const onnxc_options* options,
                          onnxc_instance** instance);
void onnxc_destroy(onnxc_instance* instance);

/* ---- Running --------------------------------------------------------------------------------- */

/** Dense, row-major values. The first buffer's size sets the number of rows, from 1 to the batch.
 * A CUDA library takes host or device memory, here and in `onnxc_read` and `onnxc_write`. It waits
 * for the device's earlier work before it reads the latter, and has finished when it returns. */
typedef struct onnxc_buffer {
  void* data; /**< Only an output's is written to. */
  size_t bytes;
} onnxc_buffer;

typedef struct onnxc_score {
  float loss;
  float accuracy; /**< A fraction, from `onnxc_evaluate` with cross-entropy or bce; else NaN. */
} onnxc_score;

/** Sets the length of the sequences in the buffers of later calls, from 1 to the compiled length,
 * which is the default. Inputs are padded with zeros and labels with -100, and outputs are cropped.
 * The model must have an attention mask. */
onnxc_status onnxc_set_length(onnxc_instance* instance, int64_t length);

/* These take each input and then each target. `score` may be null. With `--accumulate N`, every
 * Nth step updates the weights. */
onnxc_status onnxc_step(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count,
                        onnxc_score* score);
onnxc_status onnxc_evaluate(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count,
                            onnxc_score* score);
/** Does not change the weights, and keeps the gradients for `onnxc_read`. */
onnxc_status onnxc_gradients(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count,
                             onnxc_score* score);

/** Takes each input and then each output. */
onnxc_status onnxc_predict(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count);

/* ---- A loss that the caller computes: `--loss external` -------------------------------------- */

/** As `onnxc_predict`, but in training mode, and keeps what `onnxc_backward` needs. */
onnxc_status onnxc_forward(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count);
/** Takes the loss's gradient for each float output of the latest `onnxc_forward`, which are the
 * model's targets, and adds to the parameters' gradients. Buffers for the gradient for each float
 * input may follow. The weights must not have changed since that forward pass. */
onnxc_status onnxc_backward(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count);
/** Applies the accumulated gradients, and clears them. With `--accumulate`, this
 * updates before the Nth step. */
onnxc_status onnxc_update(onnxc_instance* instance);
/** Clears them instead, as after a backward pass that was needed only for the inputs' gradients. */
onnxc_status onnxc_zero_gradients(onnxc_instance* instance);

/* ---- Weights and state ----------------------------------------------------------------------- */

/* Whole tensors, in the ONNX file's own layout. A hyperparameter, such as "lr", is one float. */
onnxc_status onnxc_read(onnxc_instance* instance, onnxc_role role, const char* name, void* data,
                        size_t bytes);
onnxc_status onnxc_write(onnxc_instance* instance, onnxc_role role, const char* name,
                         const void* data, size_t bytes);

/** Moves each weight this fraction of the way to `source`'s, as for a target network. 1 copies. */
onnxc_status onnxc_blend(onnxc_instance* instance, onnxc_instance* source, float fraction);

typedef enum onnxc_format {
  ONNXC_WEIGHTS,   /**< Saves ONNX, with any `--average`. Loads that, or a checkpoint's weights. */
  ONNXC_CHECKPOINT /**< Weights, optimizer state, hyperparameters, step and seed, as safetensors. */
} onnxc_format;

/** Replaces the file atomically. */
onnxc_status onnxc_save(onnxc_instance* instance, onnxc_format format, const char* path);
onnxc_status onnxc_load(onnxc_instance* instance, onnxc_format format, const char* path);
/** `saved` stays valid until the instance is saved this way again, or destroyed. */
onnxc_status onnxc_save_memory(onnxc_instance* instance, onnxc_format format, onnxc_buffer* saved);
onnxc_status onnxc_load_memory(onnxc_instance* instance, onnxc_format format, const void* data,
                               size_t bytes);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
