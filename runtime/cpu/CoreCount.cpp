// Reads the affinity mask and the cgroup CPU quota.
#include "runtime/cpu/CoreCount.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "runtime/host/Error.h"

namespace onnxc::runtime {
namespace {

/// The integer at `index` in a file's first line; 0 if there is no such file or integer.
long readInteger(const std::string& path, int index) {
  char line[64] = "", *rest = line;
  if (std::FILE* file = std::fopen(path.c_str(), "re")) {
    std::ignore = std::fgets(line, sizeof line, file);
    std::fclose(file);
  }
  for (; index > 0; --index) std::strtol(rest, &rest, 10);
  return std::strtol(rest, nullptr, 10);
}

}  // namespace

int readCpuQuota(const char* membershipPath, const char* cgroupRoot) {
  long cores = INT_MAX;
  std::FILE* membership = std::fopen(membershipPath, "re");
  if (!membership) return INT_MAX;
  // Each line is ID:CONTROLLERS:PATH, and v2 has no controllers. An ancestor's quota applies too.
  for (char line[PATH_MAX]; std::fgets(line, sizeof line, membership);) {
    bool isV2 = std::string_view(line).starts_with("0::");
    char* path = std::strchr(line, '/');
    if (!path || (!isV2 && !std::strstr(line, "cpu,") && !std::strstr(line, "cpu:"))) continue;
    for (char* end = std::strchr(path, '\n'); end; end = std::strrchr(path, '/')) {
      *end = '\0';
      std::string prefix = fmt::format("{}{}{}/cpu.", cgroupRoot, isV2 ? "" : "/cpu", path);
      long quota = readInteger(prefix + (isV2 ? "max" : "cfs_quota_us"), 0);
      long period = readInteger(prefix + (isV2 ? "max" : "cfs_period_us"), isV2);
      if (quota > 0 && period > 0) cores = std::clamp(quota / period, 1L, cores);
    }
  }
  std::fclose(membership);
  return static_cast<int>(cores);
}

int countAvailableCores() {
  cpu_set_t mask;
  return std::min(sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : 1,
                  readCpuQuota());
}

}  // namespace onnxc::runtime
