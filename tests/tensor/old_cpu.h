// Runs some of this program's tests again, on an emulated CPU that has no AVX.
#pragma once

#include <filesystem>
#include <string>

#include "base/system/process.h"
#include "tests/support/matchers.h"

namespace gradpool::test {

// An instruction that the CPU lacks ends the program with SIGILL. Needs Debian's qemu-user.
inline void ExpectToPassOnOldCpus([[maybe_unused]] const std::string& filter) {
#ifdef __x86_64__
  // SSE4.2, and the first x86-64 with only SSE2.
  for (const char* cpu : {"Nehalem", "Opteron_G1"}) {
    Process qemu = Must(Process::Start(
        {"/usr/bin/env", "qemu-x86_64", "-cpu", cpu,
         std::filesystem::read_symlink("/proc/self/exe"), "--gtest_filter=" + filter},
        Process::Errors::kWithOutput));
    std::string output;
    while (const auto line = qemu.ReadLine()) output += *line + "\n";
    EXPECT_EQ(qemu.Wait(), 0) << cpu << "\n" << output;
    EXPECT_THAT(output, testing::ContainsRegex("PASSED  . [1-9]")) << cpu;
    EXPECT_THAT(output, testing::Not(testing::HasSubstr("AVX"))) << cpu;
  }
#else
  GTEST_SKIP() << "this is not an x86-64 program";
#endif
}

}  // namespace gradpool::test
