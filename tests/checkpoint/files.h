// Ways to look into a data folder, and to spoil it.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "gradpool/tensor.h"
#include "tests/cli/command.h"

namespace gradpool::test {

namespace fs = std::filesystem;

inline void WriteFile(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// Replaces the first `old_text` in a file.
inline void Edit(const std::string& path, const std::string& old_text,
                 const std::string& new_text) {
  std::string text = ReadFile(path);
  WriteFile(path, text.replace(text.find(old_text), old_text.size(), new_text));
}

inline void FlipLastBit(const std::string& path) {
  std::string bytes = ReadFile(path);
  bytes.back() ^= 1;
  WriteFile(path, bytes);
}

// The checkpoints' folders, sorted.
inline std::vector<std::string> FoldersIn(const std::string& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory()) names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

inline std::vector<std::string> FilesUnder(const std::string& folder) {
  std::vector<std::string> paths;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

inline void CopyInto(const std::string& from, const std::string& to) {
  fs::copy(from, to, fs::copy_options::recursive | fs::copy_options::skip_existing);
}

// Equal only for tensors of one form and the same bits.
inline std::string BitsOf(const Tensor& tensor) {
  return Describe(tensor) +
         std::string(reinterpret_cast<const char*>(tensor.data()), tensor.byte_size());
}

}  // namespace gradpool::test
