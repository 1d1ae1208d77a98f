// Follows the pseudocode and the exceptions in Intel's Software Developer's Manual. What would
// fault on the hardware aborts. The executable is linked with --wrap=syscall, for arch_prctl.
#include "test/codegen/AmxEmulator.h"

#include <sys/syscall.h>
#include <ucontext.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstring>

// libgcc's record of CPUID, which `__builtin_cpu_supports` reads.
extern "C" unsigned __cpu_features2[];

namespace onnxc::test {
namespace {

constexpr int tileCount = 8, maxTileRows = 16, maxTileRowBytes = 64;

bool isEmulating = false;
std::atomic<bool> isPermissionDenied, hasPermission;
std::atomic<int64_t> multiplyCount;

struct Tile {
  int rows, rowBytes;
  uint32_t words[maxTileRows][maxTileRowBytes / 4];
};
thread_local std::array<Tile, tileCount> tiles;

void faultUnless(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "AMX fault: %s\n", message);
  std::abort();
}

Tile& getTile(int number) {
  faultUnless(hasPermission, "the process has not requested XTILEDATA");
  faultUnless(number < tileCount && tiles[number].rows > 0, "the tile is not configured");
  faultUnless(tiles[number].rowBytes % 4 == 0, "colsb is not a multiple of 4");
  return tiles[number];
}

void loadConfiguration(const uint8_t* bytes) {
  faultUnless(bytes[0] == 1, "the palette is not 1");
  std::array<uint8_t, 64> reserved;
  std::memcpy(reserved.data(), bytes, reserved.size());
  reserved[0] = 0;
  for (int i : seq(tileCount)) {
    Tile& tile = tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8};
    faultUnless(tile.rows <= maxTileRows && tile.rowBytes <= maxTileRowBytes &&
                    (tile.rows == 0) == (tile.rowBytes == 0),
                "a tile's rows or colsb are invalid");
    reserved[48 + i] = reserved[16 + 2 * i] = reserved[17 + 2 * i] = 0;
  }
  faultUnless(all_of(reserved, std::logical_not()), "start_row or a reserved byte is not 0");
}

float flushDenormal(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x;
}

/// The even and the odd elements are summed apart, and then added to `c`.
void multiplyTiles(Tile& c, const Tile& a, const Tile& b) {
  faultUnless(&c != &a && &c != &b && &a != &b, "tdpbf16ps names a tile twice");
  faultUnless(c.rows == a.rows && c.rowBytes == b.rowBytes && a.rowBytes == 4 * b.rows,
              "the shapes of tdpbf16ps do not match");
  auto getElement = [](uint32_t word, int half) {
    return flushDenormal(std::bit_cast<float>(word >> 16 * half << 16));
  };
  for (int m : seq(c.rows))
    for (int n : seq(c.rowBytes / 4)) {
      std::array<float, 2> sums{};
      for (int k : seq(b.rows))
        for (int half : {0, 1})
          sums[half] = flushDenormal(std::fma(getElement(a.words[m][k], half),
                                              getElement(b.words[k][n], half), sums[half]));
      float total = std::bit_cast<float>(c.words[m][n]) + flushDenormal(sums[0] + sums[1]);
      c.words[m][n] = std::bit_cast<uint32_t>(flushDenormal(total));
    }
  ++multiplyCount;
}

/// An instruction with a three-byte VEX prefix: C4, R̄X̄B̄mmmmm, Wv̄v̄v̄v̄Lpp, the opcode, and ModRM.
struct Instruction {
  explicit Instruction(const greg_t* registers) {
    const auto* code = std::bit_cast<const uint8_t*>(registers[REG_RIP]);
    faultUnless(code[0] == 0xC4 && (code[1] & 0x1F) == 2 && !(code[2] & 0x84),
                "the illegal instruction is not VEX.128.0F38.W0");
    auto getExtension = [&](int bit) { return code[1] >> bit & 1 ? 0 : 8; };
    auto readRegister = [&](int number) {
      constexpr std::array names{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
      return registers[names[number]];
    };
    opcode = (code[2] & 3) << 8 | code[3];
    vvvv = ~code[2] >> 3 & 15;
    int mod = code[4] >> 6, base = code[4] & 7;
    reg = (code[4] >> 3 & 7) + getExtension(7);
    rm = base + getExtension(5);
    if (!(hasMemoryOperand = mod != 3)) return;
    if ((hasSib = base == 4)) {
      uint8_t sib = code[length++];
      base = sib & 7;
      if (int index = (sib >> 3 & 7) + getExtension(6); index != 4)
        scaledIndex = readRegister(index) << (sib >> 6);
    }
    bool hasBase = mod != 0 || base != 5;
    int32_t displacement = mod == 1 ? static_cast<int8_t>(code[length++]) : 0;
    if (mod == 2 || !hasBase) {
      std::memcpy(&displacement, code + length, 4);
      length += 4;
    }
    greg_t start = hasBase  ? readRegister(base + getExtension(5))
                   : hasSib ? 0
                            : registers[REG_RIP] + length;
    address = std::bit_cast<uint8_t*>(start + displacement);
  }

  int opcode;  ///< With `pp` above it: 2 stands for F3, and 3 for F2.
  int reg, rm, vvvv, length = 5;
  bool hasMemoryOperand, hasSib = false;
  uint8_t* address = nullptr;  ///< Without `scaledIndex`, which is a tile's stride.
  int64_t scaledIndex = 0;
};

void emulateInstruction(int, siginfo_t*, void* context) {
  constexpr int configure = 0x049, zero = 0x349, load = 0x34B, store = 0x24B, multiply = 0x25C;
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  Instruction in(registers);
  faultUnless(in.opcode == multiply || in.vvvv == 0, "VEX.vvvv is not 1111");
  if (in.opcode == configure && in.reg == 0 && in.hasMemoryOperand) {
    loadConfiguration(in.address + in.scaledIndex);
  } else if (in.opcode == configure && in.reg == 0 && in.rm == 0) {  // tilerelease
    tiles = {};
  } else if (in.opcode == zero && !in.hasMemoryOperand && in.rm == 0) {
    std::memset(getTile(in.reg).words, 0, sizeof(Tile::words));
  } else if ((in.opcode == load || in.opcode == store) && in.hasSib) {
    Tile& tile = getTile(in.reg);
    for (int row : seq(tile.rows)) {
      uint8_t* memory = in.address + row * in.scaledIndex;
      in.opcode == load ? std::memcpy(tile.words[row], memory, tile.rowBytes)
                        : std::memcpy(memory, tile.words[row], tile.rowBytes);
    }
  } else {
    faultUnless(in.opcode == multiply && !in.hasMemoryOperand, "the instruction is unknown");
    multiplyTiles(getTile(in.reg), getTile(in.rm), getTile(in.vvvv));
  }
  registers[REG_RIP] += in.length;
}

[[gnu::noipa]] bool reportsAmx() { return __builtin_cpu_supports("amx-bf16"); }

/// No header has the feature's position in libgcc's record, so each bit is tried in turn.
void reportAmxInCpuid() {
  constexpr int featureBits = 96;
  for (int bit = 0; bit < featureBits && !reportsAmx(); ++bit) {
    unsigned& word = __cpu_features2[bit / 32];
    unsigned before = std::exchange(word, word | 1u << bit % 32);
    if (!reportsAmx()) word = before;
  }
}

}  // namespace

cpu::Target enableAmx() {
  cpu::Target target = llvm::cantFail(cpu::Target::resolve("native"));
  if (!reportsAmx()) {
    isEmulating = true;
    reportAmxInCpuid();
    struct sigaction action{};
    action.sa_sigaction = emulateInstruction;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGILL, &action, nullptr);
  }
  hasPermission = false;
  target.features.insert(target.features.end(), {"amx-tile", "amx-bf16"});
  target.registers = {16, 32, target.registers.hasDot, /*hasAmx=*/true};
  return target;
}

void setAmxPermissionDenied(bool isDenied) { isPermissionDenied = isDenied; }

std::optional<int64_t> countEmulatedAmxMultiplies() {
  return isEmulating ? std::optional(multiplyCount.load()) : std::nullopt;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" long __real_syscall(long number, ...);
extern "C" long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f) {
  constexpr long requestPermission = 0x1023, tileData = 18;
  if (number != SYS_arch_prctl || a != requestPermission || !(isEmulating || isPermissionDenied))
    return __real_syscall(number, a, b, c, d, e, f);
  if (isPermissionDenied || b != tileData) return -1;
  hasPermission = true;
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace onnxc::test
