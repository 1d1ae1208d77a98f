// The number of cores that this process may use.
#pragma once

namespace onnxc::runtime {

/// The cores that this process's cgroups allow, rounded down to at least 1; INT_MAX with no quota.
int readCpuQuota(const char* membershipPath = "/proc/self/cgroup",
                 const char* cgroupRoot = "/sys/fs/cgroup");

/// The minimum of the affinity mask's size and the quota.
int countAvailableCores();

}  // namespace onnxc::runtime
