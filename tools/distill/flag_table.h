#pragma once
// Each flag is declared once, with its role. What a checkpoint stores, what a resumed run takes
// from it and what it may change all follow from that.

#include <fusel/io/detail/json.h>

#include <CLI/CLI.hpp>

namespace distill {

enum class Role : std::uint8_t {
  recipe,  ///< It decides the result. It is always stored, and cannot change.
  free,    ///< It is stored if it is set, and may change.
  input,   ///< The same for a path. What it names is compared by its hash.
};

/// A flag that belongs to one command line alone, as --device does, is not in the table.
class FlagTable {
 public:
  /// Returns `option`, which `command` parses into `field`.
  template <class T>
  CLI::Option* add(CLI::App& command, CLI::Option* option, const T& field, Role role) {
    flags_.push_back({&command, option, &field, role, [&field] { return value_of(field); }});
    return option;
  }

  /// Whether the flag of this field is on the command line.
  template <class T>
  bool is_given(const T& field) const {
    return state_of(&field) == State::given;
  }
  /// Whether it is given, adopted or chosen.
  template <class T>
  bool is_set(const T& field) const {
    return state_of(&field) != State::unset;
  }
  /// Gives a field this default, unless it is set.
  template <class T>
  void choose(T& field, std::type_identity_t<T> value) {
    if (is_set(field)) return;
    field = std::move(value);
    for (Flag& flag : flags_) {
      if (flag.field == &field) flag.state = State::chosen;
    }
  }

  /// Call this after parsing. It forgets the flags of the other commands.
  void close();

  /// The values to store, by flag. With a role, only those that have it.
  fusel::Json values(std::optional<Role> role = {}) const;
  /// A hash of what is given, which tells whether two command lines ask for the same.
  std::string command_hash() const;
  /// Takes the stored value of each flag that is not given, and refuses a changed recipe.
  void adopt(const fusel::Json& stored);

 private:
  enum class State : std::uint8_t { unset, given, chosen };
  struct Flag {
    const CLI::App* command;
    CLI::Option* option;
    const void* field;
    Role role;
    std::function<fusel::Json()> value;
    State state = State::unset;

    fusel::Json stored_value() const;
  };

  template <class T>
  static fusel::Json value_of(const T& field) {
    if constexpr (std::is_enum_v<T>) {
      return to_string(field);
    } else if constexpr (requires { field.has_value(); }) {
      return field ? fusel::Json(*field) : fusel::Json();
    } else {
      return field;
    }
  }
  State state_of(const void* field) const;

  std::vector<Flag> flags_;
};

/// Compact JSON. A path need not be UTF-8, and is no reason to lose a checkpoint.
std::string to_text(const fusel::Json& value);

}  // namespace distill
