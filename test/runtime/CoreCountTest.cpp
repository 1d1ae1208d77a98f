// The CPU quota of a process, read from mock cgroup hierarchies.
#include <gtest/gtest.h>

#include <climits>
#include <filesystem>
#include <fstream>
#include <map>

#include "runtime/cpu/CoreCount.h"

namespace onnxc::runtime {
namespace {

namespace fs = std::filesystem;

int readMockQuota(const char* membership, const std::map<std::string, std::string>& files) {
  std::string root = fs::temp_directory_path() / "cgroup-XXXXXX";
  EXPECT_NE(mkdtemp(root.data()), nullptr);
  std::ofstream(root + "/membership") << membership;
  for (const auto& [name, contents] : files) {
    fs::create_directories((fs::path(root) / name).parent_path());
    std::ofstream(fs::path(root) / name) << contents << '\n';
  }
  int quota = readCpuQuota((root + "/membership").c_str(), root.c_str());
  fs::remove_all(root);
  return quota;
}

TEST(CpuQuota, TakesTheMinimumOverV2Ancestors) {
  EXPECT_EQ(readMockQuota("0::/jobs/7/step\n", {{"cpu.max", "800000 100000"},
                                                {"jobs/cpu.max", "350000 100000"},
                                                {"jobs/7/cpu.max", "300000 50000"},
                                                {"jobs/7/step/cpu.max", "max 100000"},
                                                {"other/cpu.max", "100000 100000"}}),
            3);
  EXPECT_EQ(readMockQuota("0::/\n", {{"cpu.max", "20000 100000"}}), 1);
  EXPECT_EQ(readMockQuota("0::/\n", {{"cpu.max", "max 100000"}}), INT_MAX);
}

TEST(CpuQuota, ReadsV1) {
  const char* membership = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n";
  EXPECT_EQ(readMockQuota(membership, {{"cpu/cpu.cfs_quota_us", "-1"},
                                       {"cpu/cpu.cfs_period_us", "100000"},
                                       {"cpu/docker/abc/cpu.cfs_quota_us", "400000"},
                                       {"cpu/docker/abc/cpu.cfs_period_us", "100000"}}),
            4);
  // A container has its own cgroup mounted as the root.
  EXPECT_EQ(readMockQuota(membership, {{"cpu/cpu.cfs_quota_us", "200000"},
                                       {"cpu/cpu.cfs_period_us", "100000"}}),
            2);
}

}  // namespace
}  // namespace onnxc::runtime
