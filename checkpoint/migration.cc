#include "checkpoint/migration.h"

#include <string_view>
#include <vector>

namespace gradpool::checkpoint {
namespace {

using json::Json;

// Format 1 recorded that the variable B is also called A by a claim of this and "A=B".
constexpr std::string_view kAliasClaim = "gradpool.alias ";

Json& ObjectIn(Json& object, const char* key) {
  json::Require(object.is_object() && object.contains(key) && object[key].is_object(),
                "the objects that describe a model");
  return object[key];
}

// Returns whether the claim was of an alias.
bool AddAlias(std::string_view claim, const Json& variables, Json& exports) {
  if (!claim.starts_with(kAliasClaim)) return false;
  const std::string both(claim.substr(kAliasClaim.size()));
  for (size_t at = both.find('='); at != std::string::npos; at = both.find('=', at + 1)) {
    const std::string alias = both.substr(0, at);
    const std::string variable = both.substr(at + 1);
    if (alias.empty() || !variables.contains(variable) || variables.contains(alias)) continue;
    exports[alias] = exports[variable] = {{"variable", variable}, {"form", nullptr}};
    return true;
  }
  return false;
}

}  // namespace

Json ManifestFromFormat1(Json manifest) {
  manifest["since"] = manifest.value("written", Json());
  manifest["is_interim"] = false;
  manifest["diverging"] = Json::array();
  manifest["origins"] = Json::object();
  return manifest;
}

Json PartFromFormat1(Json part) {
  for (Json& model : ObjectIn(part, "models")) {
    Json& spec = ObjectIn(model, "spec");
    Json& exports = spec["exports"] = Json::object();

    std::vector<std::string> keys;
    json::ReadMember(model, "claimed", keys);
    for (const char* key : {"claimed", "data", "extras", "starting_hyperparameters", "set_at"}) {
      model[key] = Json::object();
    }
    model["origin"] = 1;  // The same at every restore.
    model["norms"] = {{"usual", 0}, {"first_steps", 0}, {"far_steps", 0}};
    for (const std::string& key : keys) {
      // When it was claimed is not known, so only a rollback to the start undoes it.
      if (!AddAlias(key, ObjectIn(spec, "variables"), exports)) model["claimed"][key] = 0;
    }
  }
  return part;
}

Json PartFromFormat2(Json part) {
  for (Json& model : ObjectIn(part, "models")) {
    for (Json& table : ObjectIn(ObjectIn(model, "spec"), "tables")) {
      json::Require(table.is_object(), "the options of a table");
      table["expire_after"] = nullptr;
    }
    for (Json& files : ObjectIn(model, "tables"))
      files = Json::array({{{"files", files}, {"has_all_sightings", true}}});
  }
  return part;
}

}  // namespace gradpool::checkpoint
