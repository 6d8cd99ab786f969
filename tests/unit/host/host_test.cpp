#include <csignal>
#include <filesystem>
#include <fstream>

#include <gtest/gtest.h>
#include <unistd.h>

#include "base/error.h"
#include "host/process.h"
#include "host/resources.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

class MachineFiles : public testing::Test {
 protected:
  MachineFiles() {
    write("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 33554432 kB\n");
  }
  ~MachineFiles() override { fs::remove_all(root_); }

  void write(const fs::path& path, const std::string& content) const {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << content;
  }

  fs::path root_ = fs::temp_directory_path() / fmt::format("stoker-host-{}", getpid());
};

TEST_F(MachineFiles, WithoutALimitRamIsTheHosts) {
  write("proc/self/cgroup", "0::/\n4:memory:/\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(read_ram(root_).total, 64 * kGiB);
  EXPECT_EQ(read_ram(root_).available, 32 * kGiB);
}

TEST_F(MachineFiles, MappedFilesOfARamDiskAreFoundAmongLinesWithoutNumbers) {
  write("proc/self/status", "Name:\tstoker\nState:\tR (running)\nRssShmem:\t 1048576 kB\n");
  EXPECT_EQ(read_ram(root_).own_shared, kGiB);
}

TEST_F(MachineFiles, TheTightestAncestorLimitsRamInVersion2) {
  write("proc/self/cgroup", "0::/system.slice/llama.service\n");
  write("sys/fs/cgroup/system.slice/llama.service/memory.max", std::to_string(16 * kGiB));
  write("sys/fs/cgroup/system.slice/memory.max", std::to_string(8 * kGiB));
  write("sys/fs/cgroup/system.slice/memory.current", std::to_string(5 * kGiB));
  write("sys/fs/cgroup/system.slice/memory.stat", fmt::format("anon 1\ninactive_file {}\n", 2 * kGiB));
  const Ram ram = read_ram(root_);
  EXPECT_EQ(ram.total, 8 * kGiB);
  EXPECT_EQ(ram.available, 5 * kGiB);
  EXPECT_EQ(ram.host_total, 64 * kGiB);
}

TEST_F(MachineFiles, TheLevelAtWhichAGroupIsThrottledLimitsRamToo) {
  write("proc/self/cgroup", "0::/llama.service\n");
  write("sys/fs/cgroup/llama.service/memory.max", "max\n");
  write("sys/fs/cgroup/llama.service/memory.high", std::to_string(6 * kGiB));
  write("sys/fs/cgroup/llama.service/memory.current", std::to_string(kGiB));
  EXPECT_EQ(read_ram(root_).total, 6 * kGiB);
  EXPECT_EQ(read_ram(root_).available, 5 * kGiB);
}

TEST_F(MachineFiles, AContainerSeesItsOwnGroupAtTheTopInVersion1) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", std::to_string(4 * kGiB));
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(read_ram(root_).total, 4 * kGiB);
  EXPECT_EQ(usable_threads(root_), 1);
}

constexpr Seconds kPatience{30};

TEST(Process, CapturesBothOutputsAndTheStatusWithoutAShell) {
  const CapturedRun run =
      run_and_capture({"sh", "-c", "echo \"$0\"; echo two >&2; exit 3", "$(one) *"}, kPatience);
  EXPECT_EQ(run.output, "$(one) *\ntwo\n");
  EXPECT_EQ(run.exit_status, 3);
}

TEST(Process, GivesUpOnEndlessPrograms) {
  EXPECT_FALSE(run_and_capture({"sleep", "100"}, Seconds(0.05)).exit_status);
  EXPECT_LT(run_and_capture({"yes"}, kPatience).output.size(), 5 * kMiB);
  EXPECT_THROW(run_and_capture({"/no/such/program"}, kPatience), Error);
}

TEST(Process, StopsItsWholeGroupAndNoOther) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const ChildProcess stubborn({"sh", "-c", "trap '' TERM; sleep 100 & echo; wait"}, ends[1]);
  close(ends[1]);
  const ChildProcess bystander({"sleep", "100"}, STDERR_FILENO);
  char byte = 0;
  ASSERT_EQ(read(ends[0], &byte, 1), 1);

  EXPECT_EQ(stubborn.stop(Seconds(0.02)), 128 + SIGKILL);
  EXPECT_EQ(read(ends[0], &byte, 1), 0);  // The grandchild held the pipe too.
  close(ends[0]);
  EXPECT_FALSE(bystander.wait_for(Seconds(0)));
  EXPECT_EQ(bystander.stop(kPatience), 128 + SIGTERM);
}

}  // namespace
}  // namespace stoker
