// Snake on a GPU, with a thread for each column.
#include "snake.h"

template <typename Work>
__global__ void eachColumn(Work work) {
  int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (column < work.columns) work(column);
}

template <typename Work>
static void run(const onnxc_op_call& call) {
  Work work(call);
  eachColumn<<<(work.columns + 127) / 128, 128, 0, static_cast<cudaStream_t>(call.stream)>>>(work);
}

extern "C" void com_example_Snake_forward(const onnxc_op_call* call) { run<Forward>(*call); }
extern "C" void com_example_Snake_backward(const onnxc_op_call* call) { run<Backward>(*call); }
