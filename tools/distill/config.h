#pragma once
// A command's flags as TOML.

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

namespace distill {

/// Gives the flags that are not on the command line the values that a file has for them. Call it
/// while `command` is being parsed. It returns the file's text.
std::string read_config(CLI::App& command, const std::string& path);

/// `flags` maps names such as "--lr" to their values.
std::string to_toml(const nlohmann::json& flags);

}  // namespace distill
