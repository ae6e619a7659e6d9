#include "base/text/json_string.h"

#include <nlohmann/json.hpp>

namespace gradpool {

std::string JsonString(std::string_view text) {
  return nlohmann::json(text).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true,
                                   nlohmann::json::error_handler_t::replace);
}

}  // namespace gradpool
