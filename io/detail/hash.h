#pragma once

#include <string>
#include <string_view>

namespace fusel {

/// XXH3 with 64 bits, as 16 hexadecimal digits.
std::string hash_of(std::string_view bytes);

}  // namespace fusel
