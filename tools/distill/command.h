#pragma once
// What the commands of fusel-distill share. Each flag is declared once, with its role. The help,
// what a checkpoint stores, what a resumed run takes from it and what it may change all follow.

#include <fusel/fusel.h>

#include "config.h"
#include "flags.h"

namespace distill {

using namespace fusel;
using Int = std::int64_t;
using Json = nlohmann::json;

enum Role : std::uint8_t {
  local,       ///< It belongs to one command line alone, as --device does.
  recipe,      ///< It decides the result. It is always stored, and cannot change.
  may_change,  ///< It is stored if it is set.
  input,       ///< The same for a path. What it names is compared by its hash.
};

/// Compact JSON. A path need not be UTF-8, and is no reason to lose a checkpoint.
inline std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

class Command {
 public:
  Command(CLI::App& parent, const char* name, const char* help);
  virtual ~Command() = default;

  /// Call this after parsing. It returns the exit status.
  int start(const std::string& command_line);

  CLI::App& app;

 protected:
  virtual int run() = 0;

  template <class T>
  CLI::Option* add(CLI::Option* option, T& field, Role role) {
    flags_.push_back({option, &field, role, [&field] { return value_of(field); }});
    return option;
  }
  CLI::Option* flag(const char* name, bool& field, Role role, const char* help) {
    return add(app.add_flag(name, field, help), field, role);
  }
  /// The help shows the default, unless it says how that is chosen.
  template <class T>
  CLI::Option* value(const char* name, T& field, Role role, const char* help) {
    CLI::Option* option = add(app.add_option(name, field, help), field, role);
    if constexpr (std::is_arithmetic_v<T>) {
      if (std::strstr(help, "default") == nullptr) option->capture_default_str();
    }
    return option;
  }
  CLI::Option* number(const char* name, double& field, Role role, const char* help, double least,
                      double most = 1e30) {
    return value(name, field, role, help)->check(CLI::Range(least, most));
  }
  template <class T>
  CLI::Option* size(const char* name, T& field, Role role, const char* help, Int least = 1,
                    Int most = 1 << 24) {
    return value(name, field, role, help)->check(CLI::Range(least, most));
  }
  CLI::Option* path(const char* name, std::string& field, Role role, const char* kind,
                    const char* help) {
    return value(name, field, role, help)->type_name(kind);
  }
  template <class T>
  CLI::Option* choice(const char* name, T& field, Role role, std::vector<T> choices,
                      const char* help) {
    return add(flags::add_choice(app, name, field, std::move(choices), help), field, role);
  }

  // Groups of flags that several commands have. Those without a field go into `job`.
  void add_running(const char* batch_help = nullptr);
  void add_ranks();
  void add_rows();
  void add_reading();
  void add_token_bits();
  void add_teacher_dtype();
  std::vector<CLI::Option*> add_size(nn::PrunedSize& field);
  void add_tokenizer(std::string& field);
  void add_sampling(const char* temperature_flag, double& temperature, double& top_p);

  /// Whether the flag of this field is on the command line, and whether it has any value yet.
  bool is_given(const auto& field) const { return state_of(&field) == State::given; }
  bool is_set(const auto& field) const { return state_of(&field) != State::unset; }
  /// Gives a field this default, unless it is set.
  template <class T>
  void choose(T& field, std::type_identity_t<T> chosen) {
    if (is_set(field)) return;
    field = std::move(chosen);
    std::ranges::find(flags_, static_cast<void*>(&field), &Flag::field)->state = State::chosen;
  }

  /// The values to store, by flag, or only those that are given.
  Json values(bool only_given = false) const;
  /// Updates `earlier` with `later`, and drops the flags that those exclude.
  Json updated(Json earlier, const Json& later) const;
  /// Takes the stored value of each flag that is not given, and refuses a changed recipe.
  void adopt(const std::string& place, const Json& stored);

  training::InferenceOptions job;

 private:
  enum class State : std::uint8_t { unset, given, chosen };
  struct Flag {
    CLI::Option* option;
    void* field;
    Role role;
    std::function<Json()> value;
    State state = State::unset;
  };

  template <class T>
  static Json value_of(const T& field) {
    if constexpr (std::is_enum_v<T>) {
      return to_string(field);
    } else if constexpr (requires { field.has_value(); }) {
      return field ? Json(*field) : Json();
    } else {
      return field;
    }
  }
  State state_of(const void* field) const;
  void announce_device() const;

  std::vector<Flag> flags_;
  std::string device_name_, config_text_;
  std::optional<std::string> teacher_dtype_;
  double timeout_ = 600;
  bool runs_model_ = false, has_ranks_ = false;
};

using Commands = std::vector<std::unique_ptr<Command>>;
void add_cache_commands(CLI::App& app, Commands& all);
void add_train_command(CLI::App& app, Commands& all);
void add_model_commands(CLI::App& app, Commands& all);

}  // namespace distill
