#pragma once
// JSON as people and Python save it, in bounded memory.

#include <fusel/tensor/detail/fail.h>

#include <nlohmann/json.hpp>

#include <filesystem>

namespace fusel {

using Json = nlohmann::json;

/// Parses an object. It allows a byte-order mark, half a surrogate pair, and Python's NaN (as text)
/// and Infinity (as 1e308). With a callback, that must keep the memory bounded.
Json parse_object(std::string_view text, const Json::parser_callback_t& callback = nullptr);

Json read_object(const std::filesystem::path& path);

/// A value as it can stand in a one-line message.
std::string brief(const Json& value);

/// `value`, which is known as `name`, as an integer in [least, most].
Int integer_in(const Json& value, std::string_view name, Int least, Int most);

/// The version of a stored format, which must be one from 1 to `newest`.
int known_version(const Json& version, int newest);

/// The member of an object; null if it has none, or is no object.
const Json& member(const Json& object, const char* key);

}  // namespace fusel
