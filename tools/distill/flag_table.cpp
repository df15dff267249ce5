#include "flag_table.h"

#include <fusel/io/detail/hash.h>

namespace distill {

using fusel::Json, fusel::fail, fusel::brief;

std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json FlagTable::Flag::stored_value() const {
  if (role != Role::input) return value();
  return std::filesystem::weakly_canonical(std::filesystem::absolute(value().get<std::string>()));
}

void FlagTable::close() {
  std::erase_if(flags_, [](const Flag& flag) { return !flag.command->parsed(); });
  for (Flag& flag : flags_) flag.state = flag.option->count() > 0 ? State::given : State::unset;
}

FlagTable::State FlagTable::state_of(const void* field) const {
  const auto found = std::ranges::find(flags_, field, &Flag::field);
  return found != flags_.end() ? found->state : State::unset;
}

Json FlagTable::values(std::optional<Role> role) const {
  Json values = Json::object();
  for (const Flag& flag : flags_) {
    if (flag.role == role.value_or(flag.role) &&
        (flag.role == Role::recipe || flag.state != State::unset))
      values[flag.option->get_name()] = flag.stored_value();
  }
  return values;
}

std::string FlagTable::command_hash() const {
  Json given;
  for (const Flag& flag : flags_) {
    if (flag.state == State::given) given[flag.option->get_name()] = flag.stored_value();
  }
  return fusel::hash_of(to_text(given));
}

void FlagTable::adopt(const Json& stored) {
  for (Flag& flag : flags_) {
    const std::string name = flag.option->get_name();
    if (!stored.contains(name)) continue;
    const Json& value = stored[name];
    if (flag.state == State::given) {
      if (flag.role != Role::recipe || flag.value() == value) continue;
      if (value.empty()) fail("it began without {}", name);
      fail("it began with another {}: {}", name, brief(value));
    }
    const auto replaces_it = [&](const CLI::Option* other) {
      const auto found = std::ranges::find(flags_, other, &Flag::option);
      return found != flags_.end() && found->state == State::given;
    };
    if (flag.role != Role::recipe && std::ranges::any_of(flag.option->get_excludes(), replaces_it))
      continue;
    // A stored value takes the way of a given one, and so meets the same checks.
    try {
      for (const Json& item : value)
        flag.option->add_result(item.is_string() ? item.get<std::string>() : item.dump());
      if (!value.empty()) flag.option->run_callback();
    } catch (const CLI::Error& error) {
      fail("its {} cannot be {}: {}", name, brief(value), error.what());
    }
    if (!value.is_null()) flag.state = State::chosen;
  }
}

}  // namespace distill
