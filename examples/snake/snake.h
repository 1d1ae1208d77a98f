// The Snake activation, y = x + amplitude · sin²(frequency · x), with a frequency for each column.
// The work is by column, so that a CPU and a GPU share it, and sums have a fixed order.
#pragma once

#include <onnxc_op.h>

#include <cmath>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

struct Snake {
  explicit Snake(const onnxc_op_call& call)
      : rows(call.inputs[0].shape[0]),
        columns(call.inputs[0].shape[1]),
        amplitude(static_cast<float>(call.attributes[0].numbers[0])),
        x(getFloats(call.inputs[0])),
        frequency(getFloats(call.inputs[1])) {}

  static float* getFloats(const onnxc_op_tensor& tensor) {
    return static_cast<float*>(tensor.data);
  }

  int64_t rows, columns;
  float amplitude;
  const float *x, *frequency;
};

struct Forward : Snake {
  explicit Forward(const onnxc_op_call& call) : Snake(call), y(getFloats(call.outputs[0])) {}

  HOST_DEVICE void operator()(int64_t column) const {
    for (int64_t i = column; i < rows * columns; i += columns) {
      float sine = sinf(frequency[column] * x[i]);
      y[i] = x[i] + amplitude * sine * sine;
    }
  }

  float* y;
};

struct Backward : Snake {
  explicit Backward(const onnxc_op_call& call)
      : Snake(call),
        dy(getFloats(call.inputs[3])),
        dx(getFloats(call.outputs[0])),
        dFrequency(getFloats(call.outputs[1])) {}

  HOST_DEVICE void operator()(int64_t column) const {
    float sum = 0;
    for (int64_t i = column; i < rows * columns; i += columns) {
      float derivative = dy[i] * amplitude * sinf(2 * frequency[column] * x[i]);
      if (dx) dx[i] = dy[i] + derivative * frequency[column];
      sum += derivative * x[i];
    }
    if (dFrequency) dFrequency[column] = sum;
  }

  const float* dy;
  float *dx, *dFrequency;
};
