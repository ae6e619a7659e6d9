// The common kinds of flag. Each writes to `value`, which must outlive it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cli/parsing/command.h"

namespace gradpool::cli {

Flag TextFlag(std::string name, std::string value_name, std::string& value, std::string help);
Flag FileFlag(std::string name, std::string& value, std::string help);
Flag FolderFlag(std::string name, std::string& value, std::string help);
Flag Switch(std::string name, bool& value, std::string help);
// A switch that turns `value` off.
Flag Opposite(std::string name, bool& value, std::string help);
Flag SizeFlag(std::string name, std::optional<uint64_t>& value, std::string help);
Flag CountFlag(std::string name, std::optional<int64_t>& value, std::string help);
// Items with commas between them.
Flag ListFlag(std::string name, std::string value_name, std::vector<std::string>& value,
              std::string help);

// These add what `value` holds at present to the help, as the default.
Flag CountFlag(std::string name, int64_t& value, int64_t least, std::string help);
Flag CountFlag(std::string name, int& value, int least, int most, std::string help);
// More than zero. "never" is infinite.
Flag DurationFlag(std::string name, absl::Duration& value, std::string help);

// `choose` is given the place of the word in `choices`.
Flag ChoiceFlag(std::string name, std::vector<std::string> choices,
                std::function<void(size_t)> choose, std::string help);

// For one that describes a single call, and would do harm as a standing setting.
Flag OnlyOnCommandLine(Flag flag);
// `flag` as a positional argument, which only the command line can give.
Flag Argument(Flag flag);
Flag OptionalArgument(Flag flag);

}  // namespace gradpool::cli
