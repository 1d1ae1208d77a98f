// Computes a loss in C++. Exits with the line of the first check that fails.
#include <array>
#include <cmath>

#include "model.hpp"

int main() {
  model::Trainer trainer({.lr = 0.01F});
  std::array<float, 4> x{1, 2, 0, -1}, byX{};
  std::array<float, 3> y{};
  std::array<float, 1> z{};
  trainer.forward(x, y, z);
  trainer.backward(y, z, byX);
  trainer.zero_gradients();
  if (byX[3] == 0 || trainer.read("b", ONNXC_GRADIENT)[0] != 0) return __LINE__;
  // The gradient of half the squared outputs is the outputs, which drives them to zero.
  for (int step = 0; step < 300; ++step) {
    trainer.forward(x, y, z);
    trainer.backward(y, z);
    trainer.update();
  }
  return std::abs(y[2]) + std::abs(z[0]) < 0.01F ? 0 : __LINE__;
}
