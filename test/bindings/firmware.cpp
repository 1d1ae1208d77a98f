// All that a microcontroller's program does to train: no heap, no files and no C++ library.
#include "model.h"

extern "C" int train_one_row(float* x, float* target) {
  onnxc_instance* instance = nullptr;
  if (onnxc_create(&model_model, nullptr, &instance) != ONNXC_OK) return 1;
  onnxc_buffer row[] = {{x, 4 * sizeof(float)}, {target, 3 * sizeof(float)}};
  return onnxc_step(instance, row, 2, nullptr);
}
