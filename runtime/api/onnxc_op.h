/* The interface of a custom operator's functions. For the node `Swish` in the domain `com.example`,
 * define, with C linkage:
 *
 *   void com_example_Swish_forward(const onnxc_op_call* call);
 *     inputs: the node's.  outputs: its one output, y.
 *   void com_example_Swish_backward(const onnxc_op_call* call);
 *     inputs: the node's, then y, then y's gradient.  outputs: the gradient of each of the node's.
 *
 * A function fills every output that has memory, changes no input, and throws nothing. */
#ifndef ONNXC_OP_H
#define ONNXC_OP_H

#include <stdint.h>

typedef struct onnxc_op_tensor {
  void* data; /**< Dense and row-major; on a GPU, device memory. Null for an unused gradient. */
  const int64_t* shape;
  int64_t rank;
  int64_t size; /**< In elements. */
  int64_t type; /**< 0 for float, 1 for int64_t, 2 for a byte that is 0 or 1. */
} onnxc_op_tensor;

typedef struct onnxc_op_attribute {
  const char* name;
  const char* text;      /**< Null unless it is a string. */
  const double* numbers; /**< An integer or a float, or a list of them. */
  int64_t count;
} onnxc_op_attribute;

typedef struct onnxc_op_call {
  const onnxc_op_tensor* inputs;
  int64_t input_count;
  const onnxc_op_tensor* outputs;
  int64_t output_count;
  const onnxc_op_attribute* attributes; /**< Sorted by name. */
  int64_t attribute_count;
  /** On a GPU, the `cudaStream_t` to launch kernels on. It is being captured into a graph, so the
   * function runs once and must not wait for the stream. Null on a CPU. */
  void* stream;
} onnxc_op_call;

#endif
