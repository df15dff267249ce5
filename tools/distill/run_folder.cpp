#include "run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>

namespace distill {
namespace {

using namespace fusel;
namespace fs = std::filesystem;

constexpr const char *format_name = "fusel-checkpoint", *format_version = "1";

constexpr std::array tokenizer_files{
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json",
    "merges.txt",     "chat_template.jinja"};

StateDict under(const std::string& prefix, const StateDict& all) {
  StateDict part;
  for (const auto& [name, x] : all) {
    if (name.starts_with(prefix)) part[name.substr(prefix.size())] = x;
  }
  return part;
}

/// The bytes of the whole lines up to `step`. A crash may have left more, and half a line.
std::uintmax_t length_through(const fs::path& log, Int step) {
  std::ifstream in(log);
  std::uintmax_t bytes = 0;
  for (std::string line; std::getline(in, line) && !in.eof(); bytes += line.size() + 1) {
    const Json record = Json::parse(line, nullptr, false);
    if (record.contains("step") && record["step"] > step) break;
  }
  return bytes;
}

}  // namespace

RunFolder::RunFolder(const Settings& s, Json recipe)
    : folder_(s.out),
      checkpoint_(folder_ / "checkpoint.safetensors"),
      log_path_(folder_ / "log.jsonl"),
      resume_(s.resume),
      recipe_(std::move(recipe)) {
  std::error_code error;
  for (const std::string& input : {s.teacher, s.student, s.cache}) {
    for (const fs::path& output : {folder_, folder_ / "config.json"}) {
      if (fs::equivalent(input, output, error))
        refuse("{}: this output is also an input", output.native());
    }
  }
  if (fs::create_directories(folder_, error); error) refuse("{}: {}", s.out, error.message());
  // A run that died before its first checkpoint has a log, and no model.
  const bool unfinished_run =
      fs::exists(checkpoint_) || (fs::exists(log_path_) && !fs::exists(folder_ / "config.json"));
  if (!fs::is_empty(folder_) && !s.overwrite && !(s.resume && unfinished_run)) {
    refuse("{}: the folder is not empty{}", s.out,
           s.resume ? ", and has no run to resume" : "; pass --resume or --overwrite");
  }
  lock_ = open(folder_.c_str(), O_RDONLY | O_CLOEXEC);
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    refuse("{}: another run is using this folder", s.out);
  }
}

RunFolder::~RunFolder() { close(lock_); }

Int RunFolder::restore(const nn::Module& model, nn::Optimizer& optimizer) const {
  Safetensors file = load_safetensors(checkpoint_);
  const std::string& name = checkpoint_.native();
  const Json recipe = Json::parse(file.metadata["recipe"], nullptr, false);
  if (file.metadata["format"] != format_name || !recipe.is_object() ||
      !file.tensors["step"].defined()) {
    refuse("{}: this is not a checkpoint of fusel-distill", name);
  }
  if (file.metadata["version"] != format_version)
    refuse("{}: its format version is newer than {}", name, format_version);
  // By the checkpoint's keys, so that a setting added later does not shut out an older run.
  for (const auto& item : recipe.items()) {
    if (recipe_.value(item.key(), Json()) == item.value()) continue;
    refuse("{}: the run began with another {}: {:.200}", name, item.key(), item.value().dump());
  }
  model.load_state_dict(under("model.", file.tensors));
  optimizer.load_state_dict(under("optimizer.", file.tensors));
  return file.tensors["step"].item<Int>();
}

Int RunFolder::start(const nn::Module& model, nn::Optimizer& optimizer) {
  const Int step = resume_ && fs::exists(checkpoint_) ? restore(model, optimizer) : 0;
  if (!resume_) {
    for (const char* old : tokenizer_files) fs::remove(folder_ / old);
    for (const char* old : {"config.json", "model.safetensors", "checkpoint.safetensors"})
      fs::remove(folder_ / old);
  }
  if (fs::exists(log_path_)) fs::resize_file(log_path_, length_through(log_path_, step));
  log_.open(log_path_, std::ios::app);
  return step;
}

void RunFolder::log(const Json& record) {
  if (!(log_ << record.dump() << '\n' << std::flush))
    refuse("{}: {}", log_path_.native(), std::strerror(errno));
}

void RunFolder::save(Int step, const nn::Module& model, const nn::Optimizer& optimizer) const {
  Safetensors file{
      {{"step", from_vector(std::vector{step}, {})}},
      {{"format", format_name}, {"version", format_version}, {"recipe", recipe_.dump()}}};
  for (const auto& [name, x] : model.state_dict()) file.tensors["model." + name] = x;
  for (const auto& [name, x] : optimizer.state_dict()) file.tensors["optimizer." + name] = x;
  save_safetensors(checkpoint_, file);
}

void RunFolder::finish(const nn::Decoder& model, const Settings& s) const {
  model.save(folder_);
  const bool own = !s.student.empty() && fs::exists(fs::path(s.student) / "tokenizer.json");
  const fs::path from = own ? s.student : s.teacher;
  for (const char* name : tokenizer_files) {
    if (from.empty() || !fs::exists(from / name)) continue;
    fs::remove(folder_ / name);
    fs::copy_file(from / name, folder_ / name);
  }
}

}  // namespace distill
