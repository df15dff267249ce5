#include <fusel/io/detail/archive.h>

#define XXH_INLINE_ALL  // Users of the static library then have one library less to link.
#include <xxhash.h>

namespace fusel {

std::string hash_of(std::string_view bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

}  // namespace fusel
