#include "base/system/text_file.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/text.h"

namespace gradpool {

absl::StatusOr<std::string> ReadTextFile(const std::string& path) {
  constexpr size_t kMostBytes = size_t{1} << 20;
  const auto unreadable = [&](const std::string& why) {
    return FailedPrecondition("cannot read %s: %s", Printable(path), why);
  };
  std::FILE* const file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return unreadable(std::strerror(errno));
  const absl::Cleanup close_file = [file] { std::fclose(file); };

  std::string bytes(kMostBytes + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
  if (std::ferror(file) != 0) return unreadable(std::strerror(errno));
  if (bytes.size() > kMostBytes) return unreadable("it is larger than " + FormatBytes(kMostBytes));
  if (!IsUtf8(bytes) || bytes.find('\0') != std::string::npos) {
    return unreadable("it is not UTF-8 text; save it as UTF-8");
  }
  return absl::StrReplaceAll(
      absl::StripTrailingAsciiWhitespace(absl::StripPrefix(bytes, "\xEF\xBB\xBF")),
      {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace gradpool
