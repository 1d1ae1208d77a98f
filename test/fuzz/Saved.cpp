// Loads a file into tiny.onnxtxt's instance, as weights and as a checkpoint, and saves what it
// took.
#include <cstdlib>
#include <initializer_list>

#include "tiny.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  onnxc_instance* instance = nullptr;
  if (onnxc_create(&tiny_model, nullptr, &instance) != ONNXC_OK) std::abort();
  for (onnxc_format format : {ONNXC_WEIGHTS, ONNXC_CHECKPOINT}) {
    onnxc_buffer saved{};
    if (onnxc_load_memory(instance, format, data, size) == ONNXC_OK &&
        onnxc_save_memory(instance, format, &saved) == ONNXC_OK &&
        onnxc_load_memory(instance, format, saved.data, saved.bytes) != ONNXC_OK)
      std::abort();
  }
  onnxc_destroy(instance);
  return 0;
}
