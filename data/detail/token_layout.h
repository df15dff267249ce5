#pragma once
// Tells from a file's first bytes where its token ids are, or what the file is instead.

#include <fusel/io/detail/json.h>

#include <optional>

namespace fusel::data {

struct TokenLayout {
  std::size_t offset = 0;
  int bytes = 2;
  bool is_signed = false;
  /// What fusel-prepare has put in the spare part of llm.c's header, or null.
  Json notes{};
};

TokenLayout layout_of(std::string_view file, std::optional<int> bits);

}  // namespace fusel::data
