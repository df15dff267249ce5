#include <fusel/train/detail/upgrade.h>

#include <fstream>

namespace fusel::training {
namespace {

/// Whether a log is empty, or starts with a line as ours have it.
bool is_our_log(const fs::path& path) {
  const MappedFile log(path);
  const std::string_view line =
      log.text().substr(0, std::min<std::size_t>(log.text().find('\n'), 1 << 20));
  const Json first = Json::parse(line, nullptr, false);
  const bool cut_short =
      line.size() == log.size &&
      std::ranges::any_of(std::array{R"({"step":0,)", R"({"step":1,)"}, [&](std::string_view ours) {
        return line.starts_with(ours.substr(0, line.size()));
      });
  return cut_short || (first.contains("grad_norm") && first.contains("peak_bytes"));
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

/// Whether a checkpoint is from this very command. Without --resume it must be its last, too.
bool is_from(const RunOptions& o, const fs::path& path) try {
  const Checkpoint found = Checkpoint::load(path);
  return !o.command.empty() && found.command == hash_of(o.command) &&
         (o.resume || found.step == found.steps);
} catch (const Error&) {
  if (o.resume) throw;  // It may be this run's, and must not be overwritten for being damaged.
  return false;
}

}  // namespace

RunFolder::RunFolder(const RunOptions& o) : inputs_(o.inputs), folder_(o.out, o.inputs) {
  rmdir((folder_.path() / "best").c_str());  // An early kill leaves it empty.
  const bool has_checkpoint = folder_.has(checkpoint_name), has_log = folder_.has("log.jsonl");
  const bool has_model = folder_.has("config.json") || folder_.has("model.safetensors");
  has_run_ = has_checkpoint || has_log;
  // With both flags, or with neither, the checkpoint may be that of an earlier command.
  has_own_checkpoint_ = resumes_ =
      has_checkpoint && (o.resume != o.overwrite ? o.resume : is_from(o, checkpoint_));
  overwrites_ = o.overwrite && has_run_ && !resumes_;
  // A run that died before its first checkpoint has a log, and no model.
  const bool starts_again = o.resume && has_log && !has_model;
  if (!fs::is_empty(folder_.path()) && !o.overwrite && !resumes_ && !starts_again) {
    fail("{}: the folder is not empty{}", o.out,
         o.resume ? ", and has no run to resume" : "; pass --resume or --overwrite");
  }
  if (has_checkpoint && !is_checkpoint(checkpoint_)) refuse_foreign(checkpoint_);
  if (has_log && !is_our_log(log_path_)) refuse_foreign(log_path_);
  if (has_model && !has_run_)
    fail("{}: this folder holds another model, and no run; choose another --out", o.out);
}

void RunFolder::require_room_for(const nn::Module& model, bool evaluates) {
  const Tokenizer tokenizer = tokenizer_of(model);
  upgrade(folder_, tokenizer);
  folder_.require_room_for(tokenizer.files, has_run_);
  if (evaluates || (!resumes_ && fs::is_directory(folder_.path() / "best")))
    best_.emplace(folder_.path() / "best", inputs_);
  if (best_ && evaluates) best_->require_room_for(tokenizer.files, false);
}

void RunFolder::start(Int step, const nn::Module& model) {
  writer_.prepare(model);
  if (overwrites_) {
    log_ = log_aside_ = std::make_shared<OutputFile>(log_path_);
    return;
  }
  if (best_ && !resumes_) best_->remove_model();
  log_ = std::make_shared<Descriptor>(log_path_, O_WRONLY | O_CREAT | O_APPEND);
  fs::resize_file(log_path_, resumes_ ? length_through(log_path_, step) : 0);
}

void RunFolder::log(const nlohmann::ordered_json& record) {
  writer_.check();
  log_->write(record.dump() + '\n');
}

void RunFolder::save(Checkpoint checkpoint) {
  constexpr auto kind = BackgroundWriter::Kind::checkpoint;
  writer_.snapshot(kind, {&checkpoint.model, &checkpoint.optimizer, &checkpoint.auxiliary});
  checkpoint.rng = checkpoint.rng.to(Device::cpu());
  writer_.write(kind, [this, own = std::move(checkpoint)] { write(own); });
  has_own_checkpoint_ = true;
}

void RunFolder::write(const Checkpoint& checkpoint) {
  OutputFile file(checkpoint_);
  write_checkpoint(file, checkpoint);
  if (log_aside_) {
    file.sync();
    log_aside_->sync();
    if (best_) best_->remove_model();
    folder_.remove_model();
    fs::remove(checkpoint_);
    log_aside_->commit();
    log_aside_.reset();
  }
  commit_best();
  file.commit();
}

void RunFolder::save_best(const nn::Module& model) {
  constexpr auto kind = BackgroundWriter::Kind::model;
  StateDict weights = model.state_dict();
  writer_.snapshot(kind, {&weights});
  writer_.write(kind, [this, &model, own = std::move(weights), commits = has_own_checkpoint_] {
    held_best_.emplace(model, folder_.path(), own);
    if (commits) commit_best();
  });
}

void RunFolder::commit_best() {
  if (held_best_ && best_) best_->save_model(*held_best_);
  held_best_.reset();
}

void RunFolder::finish(const nn::Module& model) {
  wait();
  folder_.save_model({model, folder_.path()});
  folder_.warn_if_it_has_no_tokenizer();
}

const char* RunFolder::what_stands() const {
  wait();
  if (log_aside_) return "the earlier run is as it was";
  return fs::exists(checkpoint_) ? "the last checkpoint stands" : "there is no checkpoint yet";
}

}  // namespace fusel::training
