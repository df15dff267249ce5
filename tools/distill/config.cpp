#include "config.h"

#include <fusel/tensor/error.h>

#include <fmt/format.h>
#include <toml++/toml.h>

#include <cstring>

namespace distill {
namespace {

/// CLI11's own reader is no TOML parser: it cuts a quoted value at a #, for example.
class Toml : public CLI::ConfigBase {
 public:
  Toml(const CLI::App& command, std::string path) : command_(command), path_(std::move(path)) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& in) const override {
    toml::table table;
    try {
      table = toml::parse(in);
    } catch (const toml::parse_error& error) {
      refuse(error.source(), std::string(error.description()));
    }
    std::map<std::string, CLI::ConfigItem> named;
    for (const auto& [key, value] : table) {
      CLI::ConfigItem item{.name = std::string(key.str())};
      std::ranges::replace(item.name, '_', '-');
      const CLI::Option* option = command_.get_option_no_throw("--" + item.name);
      const std::string shown = fmt::format("{:.60}", nlohmann::json(key.str()).dump());
      if (option == nullptr || !option->get_configurable())
        refuse(key.source(), fmt::format("{} has no key {}", command_.get_name(), shown));
      if (named.contains(item.name)) refuse(key.source(), shown + " is given twice");

      const bool is_switch = option->get_expected_min() == 0;
      const auto add = [&](const toml::node& node) {
        if (is_switch ? !node.is_boolean() : !node.is_string() && !node.is_number()) {
          refuse(node.source(),
                 shown + (is_switch ? " takes true or false" : " takes a string or a number"));
        }
        item.inputs.push_back(text_of(node));
      };
      if (const toml::array* all = value.as_array(); all != nullptr && !is_switch) {
        std::ranges::for_each(*all, add);
      } else {
        add(value);
      }
      // The command line's --epochs replaces the file's steps too.
      if (std::ranges::any_of(option->get_excludes(), &CLI::Option::count)) item.inputs.clear();
      named[item.name] = item;
    }
    std::vector<CLI::ConfigItem> found;
    for (const auto& [name, item] : named) {
      if (!item.inputs.empty()) found.push_back(item);
    }
    return found;
  }

 private:
  static std::string text_of(const toml::node& node) {
    if (node.is_string()) return node.value_or(std::string());
    if (node.is_boolean()) return fmt::to_string(node.value_or(false));
    return node.is_integer() ? fmt::to_string(node.value_or(std::int64_t{}))
                             : fmt::to_string(node.value_or(0.0));
  }
  [[noreturn]] void refuse(const toml::source_region& place, const std::string& cause) const {
    throw fusel::Error(fmt::format("{}: line {}: {}", path_, place.begin.line, cause));
  }

  const CLI::App& command_;
  std::string path_;
};

/// TOML spells numbers, booleans and arrays as JSON does, but has no integer past 63 bits.
std::string literal(const nlohmann::json& value) {
  if (value.is_array()) {
    std::vector<std::string> items(value.size());
    std::ranges::transform(value, items.begin(), literal);
    return fmt::format("[{}]", fmt::join(items, ", "));
  }
  if (value.is_number_unsigned() && value.get<std::uint64_t>() > INT64_MAX)
    return literal(value.dump());
  if (!value.is_string()) return value.dump();
  std::ostringstream out;
  out << toml::toml_formatter(toml::value(value.get<std::string>()),
                              toml::format_flags::allow_unicode_strings);
  return out.str();
}

}  // namespace

std::string read_config(CLI::App& command, const std::string& path) {
  std::ifstream file(path);
  std::stringstream text;
  file.peek();  // A folder opens, and fails only here.
  if (file.fail()) throw fusel::Error(fmt::format("{}: {}", path, std::strerror(errno)));
  if (!file.eof()) text << file.rdbuf();
  command.config_formatter(std::make_shared<Toml>(command, path));
  command.parse_from_stream(text);
  return text.str();
}

std::string to_toml(const nlohmann::json& flags) {
  std::string text;
  for (const auto& flag : flags.items())
    text += fmt::format("{} = {}\n", flag.key().substr(2), literal(flag.value()));
  return text;
}

}  // namespace distill
