#pragma once

#include <fusel/io/detail/json.h>
#include <fusel/ops/activations.h>

#include <optional>

namespace fusel::nn {

/// The fields of a config.json, or of an object in one, where null is as good as missing. Each
/// field that is read is written back with the value that it was given or took by default, since
/// vLLM, llama.cpp and mlx-lm have defaults of their own.
class Config {
 public:
  explicit Config(Json object) : object_(std::move(object)) {}

  const Json& operator[](const char* key) const { return member(object_, key); }
  bool contains(const char* key) const { return object_.contains(key); }
  void set(const char* key, Json value) { object_[key] = std::move(value); }
  void erase(const char* key) { object_.erase(key); }
  const Json& completed() const { return object_; }

  /// Gives these fields a family's defaults, where they are missing or null.
  void fill(const Json& defaults);
  /// The same for a field in which null has a meaning of its own.
  void fill_if_missing(const char* key, Json usual);

  Int size(const char* key, Int usual, Int most = 1 << 24);
  double positive(const char* key, std::optional<double> usual = {});
  bool flag(const char* key, bool usual);
  Activation activation(const char* key, const char* usual);
  /// Each special token that is missing altogether gets its default, or null if that is no id here.
  void default_tokens(const Json& usual);

  /// For a feature that is not implemented: the field must be missing or have this value.
  void require(const char* key, const Json& allowed) const;
  [[noreturn]] void refuse(const char* key, std::string_view rule) const;

 private:
  const Json& or_default(const char* key, const Json& usual);

  Json object_;
};

inline constexpr Int most_layers = 1024;

}  // namespace fusel::nn
