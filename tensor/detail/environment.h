#pragma once

#include <cstdlib>
#include <string_view>

namespace fusel {

/// Whether an environment variable is set to something other than "" or "0".
inline bool environment_switch(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 && std::string_view(value) != "0";
}

}  // namespace fusel
