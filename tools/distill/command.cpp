#include "command.h"

namespace distill {

Command::Command(CLI::App& parent, const char* name, const char* help)
    : app(*parent.add_subcommand(name, help)) {
  app.add_option_function<std::string>(
         "--config", [this](const std::string& path) { config_text_ = read_config(app, path); },
         "TOML, with the values of flags that are not on the command line")
      ->type_name("FILE")
      ->configurable(false);
  flag("--allow-tokenizer-mismatch", job.allow_tokenizer_mismatch, may_change,
       "Go on though the models or the tokens disagree on what an id means");
  job.on_start = [this] { announce_device(); };
}

void Command::add_running(const char* batch_help) {
  runs_model_ = true;
  flags::add_device(app, device_name_);
  choice("--dtype", job.dtype, recipe, {DType::f32, DType::bf16},
         "The dtype of the models' weights (default: bf16 on a GPU, and f32 on the CPU)")
      ->default_str("");
  if (batch_help != nullptr) size("--batch", job.batch_size, may_change, batch_help);
}

void Command::add_ranks() {
  has_ranks_ = true;
  number("--timeout", timeout_, local, "The seconds that a rank waits for one that is silent", 0.1,
         1e9);
}

void Command::add_rows() {
  add_running("The rows that a rank runs at once (default: from the data and the memory)");
  size("--seq-len", job.seq_len, recipe,
       "The tokens in a row (default: what holds the longest document, up to 16384; 512 for a "
       "stream)",
       2);
  add_token_bits();
  add_ranks();
}

void Command::add_token_bits() {
  value("--token-bits", job.token_bits, may_change,
        "The width of the ids in a token file that has no header (default 16)")
      ->check(CLI::IsMember({16, 32, 64}));
}

void Command::add_teacher_dtype() {
  value("--teacher-dtype", teacher_dtype_, recipe,
        "Hold the teacher's layers in FP8, which is faster and smaller, and a little less exact")
      ->check(CLI::IsMember({"fp8"}))
      ->each([this](const std::string&) { job.fp8_teacher = true; });
}

void Command::add_reading() {
  path("--tokens", job.tokens, input, "FILE",
       "Token ids from fusel-prepare, llm.c, nanoGPT or NumPy")
      ->required();
  size("--max-tokens", job.max_tokens, local, "Read only this many tokens from the start", 2,
       INT64_MAX);
  add_teacher_dtype();
  add_rows();
}

std::vector<CLI::Option*> Command::add_size(nn::PrunedSize& field) {
  return {value("--size", field.size, recipe,
                "Prune to this share of the layers' weights, by dropping layers and neurons")
              ->check(CLI::Range(1e-6, 1.0)),
          size("--layers", field.layers, recipe,
               "The student's layers; pruning keeps those that matter most", 1, 1024),
          size("--ffn", field.ffn, recipe, "The neurons in each of its layers"),
          size("--heads", field.heads, recipe, "Its query heads"),
          size("--width", field.width, recipe, "Its hidden size")};
}

void Command::add_tokenizer(std::string& field) {
  path("--tokenizer", field, local, "DIR", "A model's folder, whose tokenizer the student gets");
}

void Command::add_sampling(const char* temperature_flag, double& temperature, double& top_p) {
  number(temperature_flag, temperature, recipe,
         "The temperature of sampling; 0 takes the likeliest token", 0);
  number("--top-p", top_p, recipe,
         "Sample among the fewest likeliest tokens that have this much mass", 1e-30, 1);
}

int Command::start(const std::string& command_line) {
  for (Flag& flag : flags_) flag.state = flag.option->count() > 0 ? State::given : State::unset;
  if (runs_model_) job.device = flags::device_named(device_name_);
  if (!is_given(job.dtype)) job.dtype = job.device.is_cuda() ? DType::bf16 : DType::f32;
  const auto place = dist::Job::from_environment();
  if (!has_ranks_) return place.rank == 0 ? run() : 0;  // The first rank does it all.
  if (job.device.is_cuda()) job.device = place.device();
  job.ranks = dist::Communicator::world(job.device, std::chrono::duration<double>(timeout_));
  job.ranks.require_same(
      [&] { return command_line + config_text_; },
      "its flags are not those of rank 0; RANK=0 WORLD_SIZE=1 makes a process run alone");
  return run();
}

void Command::announce_device() const {
  const int ranks = job.ranks.size();
  std::cerr << fmt::format("device: {}{}, in {}\n", flags::describe(job.device, device_name_),
                           ranks > 1 ? fmt::format(", the first of {} ranks", ranks) : "",
                           to_string(job.dtype));
}

Command::State Command::state_of(const void* field) const {
  const auto found = std::ranges::find(flags_, field, &Flag::field);
  return found != flags_.end() ? found->state : State::unset;
}

Json Command::values(bool only_given) const {
  Json all = Json::object();
  for (const Flag& flag : flags_) {
    const bool is_stored = flag.role == recipe || flag.state != State::unset;
    if (flag.role == local || (only_given ? flag.state != State::given : !is_stored)) continue;
    Json& value = all[flag.option->get_name()] = flag.value();
    if (flag.role == input)
      value =
          std::filesystem::weakly_canonical(std::filesystem::absolute(value.get<std::string>()));
  }
  return all;
}

Json Command::updated(Json earlier, const Json& later) const {
  for (const auto& flag : later.items()) {
    for (const CLI::Option* other : app.get_option(flag.key())->get_excludes())
      earlier.erase(other->get_name());
  }
  earlier.update(later);
  return earlier;
}

void Command::adopt(const std::string& place, const Json& stored) {
  const auto is_on_the_line = [&](const CLI::Option* option) {
    return std::ranges::find(flags_, option, &Flag::option)->state == State::given;
  };
  for (Flag& flag : flags_) {
    const std::string name = flag.option->get_name();
    if (flag.role == local || !stored.contains(name)) continue;
    const Json& value = stored[name];
    if (flag.state == State::given) {
      if (flag.role != recipe || flag.value() == value) continue;
      if (value.empty()) throw Error(fmt::format("{}: it began without {}", place, name));
      throw Error(fmt::format("{}: it began with another {}: {:.60}", place, name, to_text(value)));
    }
    if (flag.role != recipe && std::ranges::any_of(flag.option->get_excludes(), is_on_the_line))
      continue;
    // A stored value takes the way of a given one, and so meets the same checks.
    try {
      for (const Json& item : value)
        flag.option->add_result(item.is_string() ? item.get<std::string>() : item.dump());
      if (!value.empty()) flag.option->run_callback();
    } catch (const CLI::Error& error) {
      throw Error(fmt::format("{}: its {} cannot be {:.60}: {:.200}", place, name, to_text(value),
                              error.what()));
    }
    if (!value.is_null()) flag.state = State::chosen;
  }
}

}  // namespace distill
