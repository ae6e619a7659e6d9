// Creating a model or joining it.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/connection.h"

namespace gradpool::client {

// As Client::OpenModel. With no spec, it only joins.
absl::StatusOr<std::shared_ptr<Handle>> OpenModel(const std::shared_ptr<Connection>& connection,
                                                  const std::string& name, const ModelSpec* spec,
                                                  const OpenOptions& options);

}  // namespace gradpool::client
