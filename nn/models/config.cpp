#include <fusel/nn/models/config.h>

namespace fusel::nn {

const Json& Config::or_default(const char* key, const Json& usual) {
  if ((*this)[key].is_null()) set(key, usual);
  return (*this)[key];
}

void Config::fill(const Json& defaults) {
  for (const auto& field : defaults.items()) or_default(field.key().c_str(), field.value());
}

void Config::fill_if_missing(const char* key, Json usual) {
  if (!contains(key)) set(key, std::move(usual));
}

Int Config::size(const char* key, Int usual, Int most) {
  const Int value = integer_in(or_default(key, usual), key, 1, most);
  set(key, value);  // `transformers` would refuse 64.0.
  return value;
}

double Config::positive(const char* key, std::optional<double> usual) {
  const Json& given = or_default(key, usual ? Json(*usual) : Json());
  if (!given.is_number() || given < 1e-30 || given > 1e30) refuse(key, "must be a positive number");
  const double value = given;
  set(key, value);
  return value;
}

bool Config::flag(const char* key, bool usual) {
  if (!or_default(key, usual).is_boolean()) refuse(key, "must be true or false");
  return (*this)[key];
}

Activation Config::activation(const char* key, const char* usual) {
  const Json& name = or_default(key, usual);
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  if (name == "relu") return Activation::relu;
  if (name == "silu" || name == "swish") return Activation::silu;
  refuse(key, "only gelu, gelu_new, relu and silu are supported");
}

void Config::default_tokens(const Json& usual) {
  for (const auto& [key, id] : usual.items())
    fill_if_missing((key + "_token_id").c_str(), id < size("vocab_size", 1) ? id : Json());
}

void Config::require(const char* key, const Json& allowed) const {
  if ((*this)[key].is_null() || (*this)[key] == allowed) return;
  refuse(key,
         allowed.is_null() ? "that is not supported" : "only " + allowed.dump() + " is supported");
}

void Config::refuse(const char* key, std::string_view rule) const {
  fail("{} is {}, but {}", key, (*this)[key].is_null() ? "missing" : brief((*this)[key]), rule);
}

}  // namespace fusel::nn
