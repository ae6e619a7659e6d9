#include "client/local_options.h"

#include <algorithm>

#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::client {
namespace {

class OwnVariables final : public LocalVariables {
 public:
  explicit OwnVariables(NamedTensors& variables) : variables_(variables) {}

  absl::StatusOr<NamedTensors> Read(const std::vector<std::string>& names) override {
    NamedTensors values;
    for (const std::string& name : names) {
      if (variables_.contains(name)) values[name] = variables_.at(name);
    }
    return values;
  }

  // In place, so that the caller's handles on the tensors stay good.
  absl::Status Write(const NamedTensors& values) override {
    for (const auto& [name, value] : values) {
      Tensor& own = variables_[name];
      if (own.dtype() != value.dtype() || own.shape() != value.shape()) own = value.Clone();
      std::copy_n(value.data(), value.byte_size(), own.mutable_data());
    }
    return absl::OkStatus();
  }

 private:
  NamedTensors& variables_;
};

}  // namespace

absl::Status CheckLocal(const ModelSpec& spec, const LocalOptions& options) {
  if (!spec.tables.empty()) {
    return FailedPrecondition(
        "local steps need a worker's own copy of all that is trained, and so cannot train the "
        "tables %s. Give the tables a model of their own",
        QuoteKeys(spec.tables));
  }
  if (!spec.optimizer) return FailedPrecondition("local steps need an optimizer, for the merges");
  if (spec.settings.target_weight || spec.settings.repeat_pushes)
    return FailedPrecondition("local steps cannot be combined with target_weight or repeat_pushes");
  int64_t trained = 0;
  for (const std::string& name : *options.names) {
    if (!spec.variables.contains(name))
      return InvalidArgument("there is no variable %s", Quote(name));
    trained += spec.buffers.contains(name) ? 0 : 1;
  }
  if (options.every < 1 || options.every > INT32_MAX)
    return InvalidArgument("every is %d; it must be from 1 to 2^31 - 1", options.every);
  if (options.fragments < 1 || options.fragments > std::min(options.every, trained)) {
    return InvalidArgument(
        "fragments is %d; it must be at least 1, and at most both every, which is %d, and the %d "
        "variables that are trained",
        options.fragments, options.every, trained);
  }
  if (!options.wait && options.overlap != 0)
    return InvalidArgument(
        "overlap is for wait=true; otherwise a merge overlaps for as long as it takes");
  if (options.overlap < 0 || options.overlap > options.every / options.fragments) {
    return InvalidArgument("overlap is %d; it must be from 0 to every / fragments, which is %d",
                           options.overlap, options.every / options.fragments);
  }
  return absl::OkStatus();
}

std::shared_ptr<LocalVariables> InPlace(NamedTensors& variables) {
  return std::make_shared<OwnVariables>(variables);
}

}  // namespace gradpool::client
