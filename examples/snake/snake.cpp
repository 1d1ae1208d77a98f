// Snake on a CPU.
#include "snake.h"

template <typename Work>
static void run(const onnxc_op_call& call) {
  Work work(call);
  for (int64_t column = 0; column < work.columns; ++column) work(column);
}

extern "C" void com_example_Snake_forward(const onnxc_op_call* call) { run<Forward>(*call); }
extern "C" void com_example_Snake_backward(const onnxc_op_call* call) { run<Backward>(*call); }
