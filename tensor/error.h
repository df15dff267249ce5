#pragma once

#include <stdexcept>

namespace fusel {

/// Every failure. The message starts with the op, and the library stays usable afterwards.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An allocation failed even after the cache was emptied.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Somebody has written to a file that was still being read.
class FileChanged : public Error {
 public:
  using Error::Error;
};

}  // namespace fusel
