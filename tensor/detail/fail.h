#pragma once

#include <fusel/tensor/error.h>

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

namespace fusel {

/// Sizes, ids and counts, in every private file.
using Int = std::int64_t;

/// What fmt is given for a value: the library's own types go through their to_string.
template <class T>
auto printable(const T& value) {
  if constexpr (requires { to_string(value); }) {
    return to_string(value);
  } else {
    return std::decay_t<const T>(value);
  }
}

/// Throws a formatted error. The message starts with the op and gives the offending values.
template <class Exception = Error, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(
    fmt::format_string<decltype(printable(std::declval<const Args&>()))...> message,
    const Args&... args) {
  throw Exception(fmt::format(message, printable(args)...));
}

/// "512 B", "1.5 GiB".
std::string format_bytes(std::size_t bytes);

}  // namespace fusel
