// What a daemon holds, as tables for people.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "gradpool/results.h"

namespace gradpool::cli {

// Printable lines with no newlines. Of each model's workers it shows `most_workers`: first those
// that the step waits for, and then the latest.
std::vector<std::string> StatusLines(const std::string& address, const ServerInfo& server,
                                     size_t most_workers = SIZE_MAX);

}  // namespace gradpool::cli
