#pragma once
// The verdict, the table and the JSON file.

#include "training.h"

namespace compare {

/// Two runs of the same objective. Differences are relative.
struct Agreement {
  std::string name, reference;
  double first, last, first_limit, last_limit;

  bool holds() const { return first <= first_limit && last <= last_limit; }
};

struct Report {
  std::vector<Agreement> agreements() const;
  bool agreed() const;
  std::string table() const;
  std::string json() const;

  std::string source;
  std::int64_t vocab;
  Settings settings;
  std::vector<Run> runs;
};

}  // namespace compare
