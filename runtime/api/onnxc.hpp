// The C API in C++17: ownership, spans and exceptions. Each model's typed class derives from this.
#ifndef ONNXC_HPP
#define ONNXC_HPP

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>
#if __cplusplus >= 202002L
#include <span>
#endif

#ifndef ONNXC_H
#include "onnxc.h"
#endif

namespace onnxc {

#if __cplusplus >= 202002L
template <typename T>
using Span = std::span<T>;
#else
/// The part of `std::span` that the API needs, for compilers that default to C++17.
template <typename T>
class Span {
 public:
  Span() = default;
  Span(T* first, size_t size) : start(first), count(size) {}
  template <typename Range, typename = std::enable_if_t<std::is_convertible_v<
                                decltype(std::data(std::declval<Range&>())), T*> > >
  Span(Range&& range) : Span(std::data(range), std::size(range)) {}

  T* data() const { return start; }
  size_t size() const { return count; }
  size_t size_bytes() const { return count * sizeof(T); }

 private:
  T* start = nullptr;
  size_t count = 0;
};
#endif

struct Error : std::runtime_error {
  explicit Error(onnxc_status code) : std::runtime_error(onnxc_last_error()), status(code) {}
  onnxc_status status;
};

using Score = onnxc_score;

class Instance {
 public:
  Instance(const onnxc_descriptor& model, const onnxc_options& options) : descriptor(&model) {
    onnxc_instance* created = nullptr;
    checkStatus(onnxc_create(&model, &options, &created));
    owned.reset(created);
  }

  onnxc_instance* handle() const { return owned.get(); }

  std::vector<onnxc_tensor> tensors(onnxc_role role = ONNXC_PARAMETER) const {
    std::vector<onnxc_tensor> all(onnxc_tensor_count(descriptor, role));
    for (size_t i = 0; i < all.size(); ++i)
      checkStatus(onnxc_describe(descriptor, role, i, &all[i]));
    return all;
  }

  std::vector<float> read(const std::string& name, onnxc_role role = ONNXC_PARAMETER) {
    std::vector<float> values;
    for (const onnxc_tensor& tensor : tensors(role))
      if (tensor.name == name && tensor.type == ONNXC_FLOAT32)
        values.resize(tensor.bytes / sizeof(float));
    checkStatus(
        onnxc_read(handle(), role, name.c_str(), values.data(), values.size() * sizeof(float)));
    return values;
  }
  void write(const std::string& name, Span<const float> values, onnxc_role role = ONNXC_PARAMETER) {
    checkStatus(onnxc_write(handle(), role, name.c_str(), values.data(), values.size_bytes()));
  }
  /// Sets a hyperparameter, such as "lr".
  void set(const std::string& name, float value) { write(name, {&value, 1}, ONNXC_HYPERPARAMETER); }

  /// Sets the length of the sequences in later calls; see `onnxc_set_length`.
  void set_length(int64_t length) { checkStatus(onnxc_set_length(handle(), length)); }

  void update() { checkStatus(onnxc_update(handle())); }
  void zero_gradients() { checkStatus(onnxc_zero_gradients(handle())); }

  void blend(Instance& source, float fraction) {
    checkStatus(onnxc_blend(handle(), source.handle(), fraction));
  }

  using Path = std::filesystem::path;
  void save_onnx(const Path& path) {
    checkStatus(onnxc_save(handle(), ONNXC_WEIGHTS, path.c_str()));
  }
  void load_weights(const Path& path) {
    checkStatus(onnxc_load(handle(), ONNXC_WEIGHTS, path.c_str()));
  }
  void save_checkpoint(const Path& path) {
    checkStatus(onnxc_save(handle(), ONNXC_CHECKPOINT, path.c_str()));
  }
  void load_checkpoint(const Path& path) {
    checkStatus(onnxc_load(handle(), ONNXC_CHECKPOINT, path.c_str()));
  }

 protected:
  template <typename T>
  static onnxc_buffer makeBuffer(Span<T> values) {
    return {const_cast<std::remove_const_t<T>*>(values.data()), values.size_bytes()};
  }

  Score runWithScore(decltype(&onnxc_step) function, std::initializer_list<onnxc_buffer> buffers) {
    Score result{};
    checkStatus(function(handle(), buffers.begin(), buffers.size(), &result));
    return result;
  }
  void runWithOutputs(decltype(&onnxc_predict) function,
                      std::initializer_list<onnxc_buffer> buffers) {
    checkStatus(function(handle(), buffers.begin(), buffers.size()));
  }

 private:
  static void checkStatus(onnxc_status status) {
    if (status != ONNXC_OK) throw Error(status);
  }

  const onnxc_descriptor* descriptor;
  std::unique_ptr<onnxc_instance, decltype(&onnxc_destroy)> owned{nullptr, onnxc_destroy};
};

}  // namespace onnxc
#endif
