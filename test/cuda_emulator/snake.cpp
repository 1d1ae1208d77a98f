// The example's custom operator for the CUDA emulator, which cannot run what nvcc makes. Like a
// kernel, the work runs when the stream gets to it.
#include "examples/snake/snake.h"

#include <dlfcn.h>

template <typename Work>
static void enqueueWork(const onnxc_op_call& call) {
  using Launch = int (*)(void* stream, void (*function)(void*), void* data);
  auto launch =
      reinterpret_cast<Launch>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchHostFunc"));
  auto runColumns = [](void* data) {
    const Work& work = *static_cast<Work*>(data);
    for (int64_t column = 0; column < work.columns; ++column) work(column);
  };
  launch(call.stream, runColumns, new Work(call));
}

extern "C" void com_example_Snake_forward(const onnxc_op_call* call) {
  enqueueWork<Forward>(*call);
}
extern "C" void com_example_Snake_backward(const onnxc_op_call* call) {
  enqueueWork<Backward>(*call);
}
