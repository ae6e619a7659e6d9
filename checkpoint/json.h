// Structs to and from JSON, for documents.cc alone.
//
// A struct has a specialisation of Fields, and an enum one of Names. Reading throws Malformed, and
// ignores keys that it does not know.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "base/text/text.h"
#include "spec/fields.h"

namespace gradpool::checkpoint::json {

using Json = nlohmann::json;

// `kAll` is an array of pairs: a value and its name.
template <typename T>
struct Names;
// For a type that is written as another: `Stand`, `Stand From(const T&)` and `T To(Stand)`.
template <typename T>
struct StandIn {};

class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void Require(bool holds, const char* what) {
  if (!holds) throw Malformed(std::string("expected ") + what);
}

template <typename T>
concept HasStandIn = requires { typename StandIn<T>::Stand; };
template <typename T>
concept Optional = requires(T value) { value.has_value(); };
template <typename T>
concept Map = requires { typename T::mapped_type; };
template <typename T>
concept List = requires(T value) { value.begin(); };

template <typename T>
Json Write(const T& value);
template <typename T>
void Read(const Json& json, T& value);

template <typename T>
void ReadMember(const Json& object, const std::string& key, T& value) {
  const auto found = object.find(key);
  if (found == object.end()) throw Malformed(Quote(key) + " is missing");
  try {
    Read(*found, value);
  } catch (const Malformed& fault) {
    throw Malformed(Quote(key) + ": " + fault.what());
  }
}

template <typename T>
Json Write(const T& value) {
  if constexpr (HasStandIn<T>) {
    return Write(StandIn<T>::From(value));
  } else if constexpr (std::is_same_v<T, double>) {
    // JSON has no number for infinity.
    return std::isfinite(value) ? Json(value) : Json(std::to_string(value));
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::string>) {
    return value;
  } else if constexpr (std::is_enum_v<T>) {
    for (const auto& [known, name] : Names<T>::kAll) {
      if (known == value) return name;
    }
    throw Malformed("an enum has an unknown value");
  } else if constexpr (Optional<T>) {
    return value ? Write(*value) : Json();
  } else if constexpr (Map<T>) {
    Json object = Json::object();
    for (const auto& [key, member] : value) object[key] = Write(member);
    return object;
  } else if constexpr (List<T>) {
    Json array = Json::array();
    for (const auto& element : value) array.push_back(Write(element));
    return array;
  } else {
    Json object = Json::object();
    Fields<T>::Visit(value,
                     [&](const char* key, const auto& member) { object[key] = Write(member); });
    return object;
  }
}

template <typename T>
void Read(const Json& json, T& value) {
  if constexpr (HasStandIn<T>) {
    typename StandIn<T>::Stand stand;
    Read(json, stand);
    value = StandIn<T>::To(std::move(stand));
  } else if constexpr (std::is_same_v<T, double>) {
    Require(json.is_number() || json == "inf", "a number");
    value = json.is_number() ? json.get<double>() : HUGE_VAL;
  } else if constexpr (std::is_same_v<T, bool>) {
    Require(json.is_boolean(), "true or false");
    value = json.get<bool>();
  } else if constexpr (std::is_integral_v<T>) {
    Require(json.is_number_unsigned()
                ? std::in_range<T>(json.get<uint64_t>())
                : json.is_number_integer() && std::in_range<T>(json.get<int64_t>()),
            "a whole number within range");
    value = json.get<T>();
  } else if constexpr (std::is_same_v<T, std::string>) {
    Require(json.is_string(), "a string");
    value = json.get_ref<const std::string&>();
  } else if constexpr (std::is_enum_v<T>) {
    const auto& all = Names<T>::kAll;
    const auto found =
        std::ranges::find_if(all, [&](const auto& one) { return json == one.second; });
    Require(found != std::end(all), "a known name");
    value = found->first;
  } else if constexpr (Optional<T>) {
    value.reset();
    if (!json.is_null()) Read(json, value.emplace());
  } else if constexpr (Map<T>) {
    Require(json.is_object(), "an object");
    for (auto member = json.begin(); member != json.end(); ++member) {
      ReadMember(json, member.key(), value[member.key()]);
    }
  } else if constexpr (List<T>) {
    Require(json.is_array(), "an array");
    value.clear();
    for (const Json& written : json) {
      typename T::value_type element;
      Read(written, element);
      value.insert(value.end(), std::move(element));
    }
  } else {
    Require(json.is_object(), "an object");
    Fields<T>::Visit(value, [&](const char* key, auto& member) {
      constexpr bool kIsRequired = !requires { Fields<T>::kMayBeLeftOut; };
      if (kIsRequired || json.contains(key)) ReadMember(json, key, member);
    });
  }
}

}  // namespace gradpool::checkpoint::json
