#include <fusel/train/detail/run_folder.h>
#include <fusel/train/detail/signals.h>

namespace fusel::training {
namespace {

using Record = nlohmann::ordered_json;
using Means = std::map<std::string, double>;
using Clock = std::chrono::steady_clock;

class Run {
 public:
  Run(Trainer& trainer, BatchSource& source, const RunOptions& options, OpenRun open)
      : trainer_(trainer), source_(source), options_(options), open_(std::move(open)) {}

  Outcome go();

 private:
  Int step() const { return trainer_.steps_taken(); }
  void read(Int step) {
    batches_ = source_.batches(step, model_);
    if (batches_.empty()) fail("fit: step {} has no batch", step);
  }
  void check();
  Means score(const auto& batches) {
    trainer_.train(false);
    const Scores scores = training::evaluate(trainer_.loss(), batches, ranks_);
    trainer_.train(true);
    return scores.terms;
  }
  Means score_held_out();
  /// Nothing, unless the model wrote them. Every rank calls it.
  Means describe_answers(const std::vector<data::Batch>& batches) const;
  void rescore_best(const Checkpoint& resumed);
  void try_the_loss();
  void take_steps();
  /// Returns false, without a step, if a signal has reached any rank.
  bool take_step(Progress& progress);
  void begin_record(const StepStats& stats);
  void write_record() {
    if (!record_.is_null() && ranks_.is_first()) ranks_.attempt([&] { folder_->log(record_); });
    record_ = {};
  }
  /// On the held-out data, or else on the first step's batches.
  void evaluate();
  void require_finite_weights() const {
    ranks_.on_first([&] {
      if (!std::ranges::all_of(model_.parameters(), is_finite))
        fail("step {}: a weight is not finite; {}", step(), folder_->what_stands());
    });
  }
  void save();
  void save_config();
  void save_and_wait() {
    save();
    ranks_.on_first([&] { folder_->wait(), save_config(); });
  }
  void finish() const;

  Trainer& trainer_;
  BatchSource& source_;
  const RunOptions& options_;
  OpenRun open_;
  nn::Module& model_ = trainer_.model();
  const dist::Ranks& ranks_ = trainer_.ranks();
  const bool has_held_out_ = options_.held_out || options_.held_out_rollouts;
  RunFolder* folder_ = open_.folder.get();  // Only the first rank has one.
  const Device device_ = model_.parameters().at(0).device();
  const Int steps_ = source_.steps();

  // A checkpoint has this beside the trainer's state.
  Checkpoint notes_{.steps = steps_,
                    .files = tokenizer_of(model_).files,
                    .hashes = options_.hashes,
                    .recipe = options_.recipe,
                    .command = hash_of(options_.command),
                    .scored_on = "one step"};
  std::unique_ptr<StopRequest> stop_;
  std::vector<data::Batch> batches_;  // These are the next step's, once they are read.
  Record record_;                     // This is the log's next line, until it is written.
  Int saved_step_ = 0;
  Clock::time_point saved_at_;
  bool save_is_due_ = false, config_is_due_ = !options_.config.empty();
  std::optional<double> last_loss_, best_loss_;
};

void Run::check() {
  if (std::min({steps_, options_.eval_every.value_or(1), options_.save_every.value_or(1)}) < 1)
    fail("fit: the steps, eval_every and save_every must be positive");
  if (ranks_.size() != dist::Job::from_environment().size)
    fail("fit: the trainer must have all of the launcher's ranks");
  notes_.hashes["order of its data"] = source_.hash();
  if (const data::Batches* batches = options_.held_out)
    notes_.scored_on =
        fmt::format("{} of {}", batches->positions(), checksum_of(batches->source()));
  if (options_.held_out_rollouts) notes_.scored_on = options_.held_out_rollouts->hash();
  if (const auto* decoder = dynamic_cast<const nn::Decoder*>(&model_))
    notes_.config = decoder->config_json();
  if (ranks_.is_first()) folder_->require_room_for(model_, has_held_out_);
  if (!open_.resumed) return;
  const Checkpoint& resumed = *open_.resumed;
  if (steps_ < resumed.steps) {
    fail(
        "{}: the run has {} steps, and can be extended, but not cut to {}; export saves the "
        "student as it is",
        options_.out, resumed.steps, steps_);
  }
  at_place(fs::path(options_.out) / checkpoint_name, [&] { resumed.require_same(notes_.hashes); });
  notes_.hashes.insert(resumed.hashes.begin(), resumed.hashes.end());
  notes_.command = resumed.command;
  saved_step_ = resumed.step;
  if (resumed.scored_on == notes_.scored_on) notes_.first_loss = resumed.first_loss;
}

Means Run::describe_answers(const std::vector<data::Batch>& batches) const {
  if (!batches[0].on_policy.value_or(false)) return {};
  Int answers = 0, tokens = 0, stopped = 0;
  for (const data::Batch& batch : batches)
    answers += batch.answers, tokens += batch.counted, stopped += batch.stopped;
  const std::vector<double> all = ranks_.sum(
      {static_cast<double>(answers), static_cast<double>(tokens), static_cast<double>(stopped)});
  if (all[0] == 0) return {};
  return {{"answer_length", all[1] / all[0]}, {"stopped", all[2] / all[0]}};
}

Means Run::score_held_out() {
  if (!options_.held_out_rollouts) return score(*options_.held_out);
  std::vector<data::Batch> rollouts;
  ranks_.on_all([&] {
    with_memory_advice([&] { rollouts = options_.held_out_rollouts->batches(0, model_); });
  });
  Means scores = score(rollouts);
  scores.merge(describe_answers(rollouts));
  return scores;
}

/// A kill may have come between the best model and the checkpoint, and the held-out data may have
/// changed.
void Run::rescore_best(const Checkpoint& resumed) {
  if (!has_held_out_ || ranks_.from_first([&] { return folder_->has_best(); }) == 0) return;
  const fs::path path = fs::path(options_.out) / "best";
  ranks_.on_all([&] {
    StateDict stored = load_safetensors(path).tensors, best = model_.state_dict();
    for (auto& [name, x] : best) {
      if (!stored[name].defined()) fail("{}: the weights lack {}", path.native(), name);
      // An upgraded run has lost the ids that it did not train.
      x = x.dim() == 2 ? slice(stored[name], 0, 0, x.size(0)) : stored[name];
    }
    at_place(path, [&] { model_.load_state_dict(best); });
  });
  best_loss_ = score_held_out()["loss"];
  ranks_.on_all([&] { model_.load_state_dict(resumed.model); });
}

/// A mistake in the loss should show before anything is written.
void Run::try_the_loss() {
  ranks_.on_all([&] { with_memory_advice([&] { read(step()); }); });
  const Tensor generator = get_rng_state();
  const Scores scores = training::evaluate(
      trainer_.loss(), std::span(batches_).first(has_held_out_ ? batches_.size() : 1), ranks_);
  set_rng_state(generator);
  if (has_held_out_) begin_record({{scores.terms}});
}

void Run::begin_record(const StepStats& stats) {
  record_ = {{"step", step()}, {"loss", stats.terms.at("loss")}};
  record_.update({{"lr", stats.lr},
                  {"grad_norm", stats.grad_norm},
                  {"tokens", stats.tokens},
                  {"tokens_per_second", 0.0},
                  {"all_tokens", stats.all_tokens},
                  {"all_tokens_per_second", 0.0},
                  {"peak_bytes", memory_stats(device_).peak_allocated_bytes},
                  {"seconds", 0.0}});
  for (const auto& [name, value] : stats.terms) {
    if (name != "loss" && !record_.emplace(name, value).second)
      fail("fit: the loss has a term named {}, which the log has a use for", name);
  }
  if (const std::optional<bool> on_policy = batches_[0].on_policy)
    record_["on_policy"] = step() > 0 && *on_policy;
}

bool Run::take_step(Progress& progress) {
  const double began = progress.seconds();
  reset_peak_memory(device_);
  const bool stops = stop_->check();
  const bool is_due = Clock::now() - saved_at_ >= options_.save_minutes * std::chrono::minutes(1);
  if (!stops && batches_.empty()) ranks_.attempt([&] { read(step()); });
  const std::vector<double> votes = ranks_.sum({stops ? 1.0 : 0.0, is_due ? 1.0 : 0.0});
  if (votes[0] > 0) return false;
  save_is_due_ = votes[1] > 0;

  const StepStats stats = trainer_.step(batches_);
  const double loss = stats.terms.at("loss");
  if (!std::isfinite(loss + stats.grad_norm)) {  // Weights that went bad are never saved.
    ranks_.on_first([&] {
      fail("step {}: the loss is {} and the gradient's norm {}; {}", step(), loss, stats.grad_norm,
           folder_->what_stands());
    });
  }
  const double ended = progress.seconds(),
               rate = static_cast<double>(stats.tokens) / (ended - began),
               of_all = static_cast<double>(stats.all_tokens) / (ended - began);
  begin_record(stats);
  record_.update(
      {{"tokens_per_second", rate}, {"all_tokens_per_second", of_all}, {"seconds", ended}});
  for (const auto& [name, value] : describe_answers(batches_)) record_.emplace(name, value);
  batches_.clear();
  progress.show(
      step(),
      fmt::format("step {}/{}, loss {:.4f}, {:.0f} tokens a second ({:.0f} counted), {} MiB",
                  step(), steps_, loss, of_all, rate, record_["peak_bytes"].get<Int>() >> 20));
  return true;
}

void Run::evaluate() {
  if (!has_held_out_) {
    if (step() > 0 && !notes_.first_loss) return;
    if (step() > 0) ranks_.on_all([&] { read(0); });
    // Rollouts differ from one student to the next, and so are no yardstick.
    if (!batches_[0].on_policy.value_or(false)) last_loss_ = score(batches_)["loss"];
    return;
  }
  Means scores = score_held_out();
  if (scores.contains("nll")) scores["perplexity"] = std::exp(scores["nll"]);
  std::string text;
  for (const auto& [name, value] : scores) {
    record_["eval_" + name] = value;
    text += fmt::format("{} {} {:.4f}", text.empty() ? "" : ",", name, value);
  }
  say("step {}, held out:{}\n", step(), text);
  last_loss_ = scores["loss"];
  if (!(scores["loss"] < best_loss_.value_or(INFINITY))) return;
  require_finite_weights();
  best_loss_ = last_loss_;
  ranks_.on_first([&] { folder_->save_best(model_); });
  if (step() > 0 && ranks_.from_first([&] { return folder_->has_own_checkpoint(); }) == 0) save();
}

void Run::save() {
  write_record();
  if (step() == saved_step_) return;
  require_finite_weights();
  // Ranks gather their state on the host, which should not hold two.
  if (ranks_.size() > 1) ranks_.on_first([&] { folder_->wait(); });
  Checkpoint state = trainer_.checkpoint(notes_);
  ranks_.on_first([&] { folder_->save(std::move(state)), save_config(); });
  saved_step_ = step();
  saved_at_ = Clock::now();
}

void Run::save_config() {
  if (!folder_->has_own_checkpoint() || !std::exchange(config_is_due_, false)) return;
  const auto marked = [](const std::string& text) {
    return "# fusel " + hash_of(text) + '\n' + text;
  };
  const fs::path path = fs::path(options_.out) / "run.toml";
  const std::string old = fs::exists(path) ? std::string(MappedFile(path).text()) : marked("");
  if (old != marked(old.substr(old.find('\n') + 1))) {
    say("warning: {} is not as fusel wrote it, and is left as it is\n", path.native());
  } else if (old != marked(options_.config)) {
    write_atomically(path, marked(options_.config));
  }
}

void Run::take_steps() {
  if (step() == 0) {
    evaluate();
    write_record();
    notes_.first_loss = last_loss_;
  }
  const Int eval_every = options_.eval_every.value_or(default_eval_every(steps_));
  Progress progress(step(), steps_);
  while (step() < steps_ &&
         with_memory_advice([&] { return take_step(progress); },
                            "a smaller --batch or --seq-len takes less, and so does --recompute")) {
    if (step() == steps_ || (has_held_out_ && step() % eval_every == 0)) {
      progress.end_line();
      evaluate();
    }
    write_record();
    if (save_is_due_ || (options_.save_every && step() % *options_.save_every == 0)) save();
  }
}

void Run::finish() const {
  folder_->finish(model_);
  if (best_loss_)
    say("{}/best: the best on the held-out data, with a loss of {:.4f}\n", options_.out,
        *best_loss_);
  if (const auto first = notes_.first_loss; first && last_loss_ && *last_loss_ > *first) {
    say("warning: the student is worse than it began: its loss on {} rose from {:.4f} to {:.4f}; "
        "try a lower --lr, or more data\n",
        has_held_out_ ? "the held-out data" : "a sample of its data", *first, *last_loss_);
  }
}

Outcome Run::go() {
  ranks_.on_all([&] { check(); });
  ranks_.require_same(
      [&] { return Json{notes_.hashes, notes_.scored_on, saved_step_, steps_}.dump(); });
  if (const std::optional<Checkpoint> resumed = std::exchange(open_.resumed, {})) {
    ranks_.on_all([&] {
      at_place(fs::path(options_.out) / checkpoint_name, [&] { trainer_.restore(*resumed); });
    });
    rescore_best(*resumed);
  }
  if (step() == 0) try_the_loss();
  stop_ = std::make_unique<StopRequest>();
  ranks_.on_first([&] {
    folder_->start(step(), model_);
    if (options_.on_start) options_.on_start();
  });
  saved_at_ = Clock::now();
  // The weights have learnt nothing from a file that has changed, so they are worth saving.
  try {
    take_steps();
  } catch (const FileChanged&) {
    if (ranks_.size() == 1) save_and_wait();
    throw;
  } catch (const dist::RankFailed& error) {
    if (error.file_changed) save_and_wait();
    throw;
  }
  stop_->all_ranks_stop();
  save_and_wait();
  if (step() == steps_) ranks_.on_first([&] { finish(); });
  return {step() == steps_, step(), best_loss_};
}

}  // namespace

OpenRun::OpenRun(const RunOptions& options, const dist::Ranks& ranks) {
  const Int resumes = ranks.from_first([&] {
    folder = std::make_shared<RunFolder>(options);
    return folder->resumes();
  });
  if (resumes != 0) ranks.on_all([&] { resumed = Checkpoint::load(options.out); });
}

Outcome fit(Trainer& trainer, BatchSource& source, const RunOptions& options,
            std::optional<OpenRun> run) {
  if (trainer.steps_taken() > 0) fail("fit: the trainer has taken steps already");
  return Run(trainer, source, options, run ? std::move(*run) : OpenRun(options, trainer.ranks()))
      .go();
}

}  // namespace fusel::training
