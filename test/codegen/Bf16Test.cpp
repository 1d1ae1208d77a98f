// Small integers are exact in bfloat16, so mixed precision on a CPU must give the evaluator's
// results exactly. Scratch memory is poisoned, so a read of an element that a bound has skipped
// shows.
#include <gtest/gtest.h>

#include <random>

#include "codegen/cpu/CpuBackend.h"
#include "dialects/layer/Module.h"
#include "dialects/layer/Tensor.h"
#include "test/codegen/AmxEmulator.h"
#include "test/codegen/Differential.h"
#include "test/codegen/RandomProgram.h"

using namespace onnxc::layer;

namespace onnxc::test {
namespace {

/// A `@predict` whose inputs are −1, 0 or 1.
class IntegerProgram {
 public:
  IntegerProgram() {
    context.loadDialect<func::FuncDialect, LayerDialect>();
    func::FuncOp program = addProgram(*module, ProgramKind::Predict);
    ops.setInsertionPoint(program.front().getTerminator());
  }

  Tensor read(ShapeRef shape, Role role = Role::Input) {
    Array initial(shape, Element::F32);
    for (Scalar& value : initial.values) value.floating = static_cast<double>(random() % 3) - 1;
    return builder.read(declareInitializedGlobal(*module, role, initial));
  }
  Tensor readCount(int64_t count) {
    Array initial({}, Element::I64);
    initial.values[0].integer = count;
    return builder.read(declareInitializedGlobal(*module, Role::Input, initial));
  }
  void write(Tensor value) {
    builder.write(
        declareInitializedGlobal(*module, Role::Output, Array(value.shape(), Element::F32)), value);
  }
  std::string findMismatch(const cpu::Target& target) {
    return test::findMismatch(*module, cpu::CpuBackend(target, Precision::Bf16), /*tolerance=*/0,
                              /*threadCount=*/3);
  }

 private:
  MLIRContext context;
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  OpBuilder ops{&context};
  layer::Builder builder{ops, module->getLoc()};
  std::mt19937 random;
};

/// h has `count` valid rows, which bound M, N or K in the matmuls that read it.
std::string checkMatmuls(const cpu::Target& target, int64_t rows, int64_t width, int64_t columns,
                         int64_t count) {
  IntegerProgram program;
  Tensor isValid = prefixMask(program.readCount(count), rows);
  auto maskRows = [&](Tensor x) { return select(broadcastInDim(isValid, x.shape(), 0), x, 0); };
  Tensor h = maskRows(matmul(program.read({rows, 32}), program.read({32, width}, Role::Parameter)));
  Tensor g =
      maskRows(matmul(program.read({rows, 32}), program.read({32, columns}, Role::Parameter)));
  Tensor weights = program.read({width, columns}, Role::Parameter);
  program.write(maskRows(matmul(h, weights)));
  program.write(maskRows(matmul(g, matrixTranspose(weights))));
  program.write(matmul(matrixTranspose(h), g));
  program.write(matmul(program.read({columns, rows}), h));
  return program.findMismatch(target);
}

std::string checkConvolutions(const cpu::Target& target, int64_t side, int64_t stride) {
  IntegerProgram program;
  ConvGeometry geometry{{stride, stride}, {1, 1}, {1, 1}};
  int64_t positions = (side - 1) / stride + 1;
  Tensor x = conv(ConvRole::Forward, program.read({3, 8, side, side}),
                  program.read({32, 8, 1, 1}, Role::Parameter), {3, 32, side, side},
                  {{1, 1}, {1, 1}, {0, 0}});
  Tensor weights = program.read({48, 32, 3, 3}, Role::Parameter);
  Tensor dy = program.read({3, 48, positions, positions});
  program.write(conv(ConvRole::Forward, x, weights, dy.shape(), geometry));
  program.write(conv(ConvRole::WeightGradient, x, dy, weights.shape(), geometry));
  program.write(conv(ConvRole::InputGradient, dy, weights, x.shape(), geometry));
  return program.findMismatch(target);
}

void checkIntegerPrograms(const cpu::Target& target) {
  for (auto [rows, width, columns, count] :
       std::initializer_list<std::array<int64_t, 4>>{{128, 64, 96, 77},
                                                     {197, 70, 37, 197},
                                                     {33, 35, 17, 0},
                                                     {600, 128, 64, 33},
                                                     {1, 512, 128, 1}})
    EXPECT_EQ(checkMatmuls(target, rows, width, columns, count), "") << rows << " rows";
  for (auto [side, stride] : {std::pair(14, 1), {18, 2}})
    EXPECT_EQ(checkConvolutions(target, side, stride), "") << "stride " << stride;
}

TEST(Bf16, IsExactOnIntegers) { checkIntegerPrograms(cantFail(cpu::Target::resolve("native"))); }

TEST(Bf16, AmxIsExactOnIntegers) {
  cpu::Target target = enableAmx();
  std::optional<int64_t> before = countEmulatedAmxMultiplies();
  checkIntegerPrograms(target);
  if (before) {
    EXPECT_GT(countEmulatedAmxMultiplies(), before);
  }
}

TEST(Bf16, AmxNeedsPermission) {
  setAmxPermissionDenied(true);
  try {
    ADD_FAILURE() << "the program ran without permission"
                  << checkMatmuls(enableAmx(), 32, 32, 32, 32);
  } catch (const std::exception& error) {
    EXPECT_TRUE(StringRef(error.what()).contains("permission to use AMX")) << error.what();
  }
  setAmxPermissionDenied(false);
}

}  // namespace
}  // namespace onnxc::test
