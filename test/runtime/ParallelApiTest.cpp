// Instances of one library on many threads at once. Built with ThreadSanitizer.
#include <gtest/gtest.h>

#include <thread>

#include "policy.hpp"

namespace {

/// Uses every kind of call, a failing one too, and returns the first layer's weights.
std::vector<float> trainPolicy(int64_t threads, const std::string& sharedFile) {
  policy::Trainer trainer({.lr = 0.01F, .threads = threads}), target;
  std::vector<float> x(trainer.tensors(ONNXC_INPUT)[0].bytes / sizeof(float));
  std::vector<float> y(trainer.tensors(ONNXC_OUTPUT)[0].bytes / sizeof(float));
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i % 7) / 7;
  for (int step = 0; step < 30; ++step) {
    target.predict(x, y);
    y[step] += 1;
    trainer.step(x, y);
    EXPECT_THROW(trainer.step(x, std::span(y).first(1)), onnxc::Error);
    target.blend(trainer, 0.5F);
  }
  trainer.save_checkpoint(sharedFile);
  target.load_checkpoint(sharedFile);
  return target.read(target.tensors()[0].name);
}

TEST(ParallelApi, InstancesShareNothing) {
  std::string file = testing::TempDir() + "onnxc-parallel-" + std::to_string(getpid());
  std::vector<float> expected = trainPolicy(1, file);
  std::vector<std::jthread> callers;
  for (int64_t threads : {1, 2, 3, 2})
    callers.emplace_back([&, threads] { EXPECT_EQ(trainPolicy(threads, file), expected); });
  callers.clear();
  std::filesystem::remove(file);
}

TEST(ParallelApi, InstanceMovesBetweenThreads) {
  policy::Trainer trainer({.threads = 2});
  std::vector<float> x(trainer.tensors(ONNXC_INPUT)[0].bytes / sizeof(float), 1);
  std::vector<float> y(trainer.tensors(ONNXC_OUTPUT)[0].bytes / sizeof(float), 1);
  float first = trainer.step(x, y), last = first;
  for (int iteration = 0; iteration < 20; ++iteration)
    std::jthread([&] { last = trainer.step(x, y); });
  EXPECT_LT(last, first);
}

}  // namespace
