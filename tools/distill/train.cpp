#include "feed.h"
#include "flags.h"
#include "progress.h"
#include "run_folder.h"
#include "student.h"
#include "trainer.h"

#include <unistd.h>

#include <cmath>
#include <csignal>

namespace distill {
namespace {

volatile std::sig_atomic_t interrupted = 0;

/// A second signal ends the program at once, unless it is SIGUSR1, which a scheduler and a launcher
/// may both pass on.
void finish_this_step(int signal) {
  interrupted = 1;
  if (signal != SIGUSR1) std::signal(signal, SIG_DFL);
}

void check_flags(const Settings& s) {
  const LossOptions &o = s.objective, usual;
  if (s.cache.empty() && s.tokens.empty()) fail("train needs --cache or --tokens");
  if (s.teacher.empty() && s.cache.empty() &&
      std::tie(o.divergence, o.beta, o.temperature, o.soft_weight, o.hard_weight) !=
          std::tie(usual.divergence, usual.beta, usual.temperature, usual.soft_weight,
                   usual.hard_weight)) {
    fail(
        "--divergence, --beta, --temperature, --soft-weight and --hard-weight need --teacher or "
        "--cache");
  }
  flags::require_a_term(o);
  if (std::isnan(s.hidden_weight)) fail("--hidden-weight is not a number");
  if (s.on_policy == 0) return;
  if (!(s.on_policy > 0)) fail("--on-policy cannot be {}", s.on_policy);
  if (o.soft_weight == 0)
    fail("--on-policy learns from the soft term alone, but --soft-weight is 0");
  if (s.generation.max_new_tokens >= s.seq_len) {
    fail("--max-new-tokens {} leaves no room for a prompt in --seq-len {}",
         s.generation.max_new_tokens, s.seq_len);
  }
}

/// A step has the same rows however they are divided. A recipe's --batch is that of all ranks.
double rows_in_a_step(const Json& recipe) {
  const Json &batch = member(recipe, "--batch"), &parts = member(recipe, "--accumulate");
  return batch.is_number() && parts.is_number() ? batch.get<double>() * parts.get<double>() : 0;
}

/// It goes by the checkpoint's keys, so that a setting added later does not shut out an older run.
void require_same_recipe(const Json& begun, const Json& now, const fs::path& path) {
  for (const auto& item : begun.items()) {
    if (member(now, item.key().c_str()) == item.value()) continue;
    if (item.key() == "--batch" || item.key() == "--accumulate") {
      if (rows_in_a_step(begun) == rows_in_a_step(now)) continue;
      fail(
          "{}: the run began with another {}: a step had {} rows, but the ranks × --batch × "
          "--accumulate are {}",
          path.native(), item.key(), rows_in_a_step(begun), rows_in_a_step(now));
    }
    fail("{}: the run began with another {}: {:.200}", path.native(), item.key(),
         item.value().dump());
  }
  for (const char* flag : {"--keep-layers", "--freeze", "--hidden-weight", "--on-policy"}) {
    if (!begun.is_null() && !begun.contains(flag) && now.contains(flag))
      fail("{}: the run began without {}", path.native(), flag);
  }
}

std::unique_ptr<nn::Decoder> resumed_student(const Settings& s, Json config,
                                             const Checkpoint& resumed) {
  if (resumed.began_with == 1) config.erase("pad_token_id");
  return nn::Decoder::from_state_dict(config.dump(), resumed.model, s.dtype, s.device);
}

/// A run from its first check to its saved model.
class Run {
 public:
  /// Only the first rank has a `folder`. No rank waits for another until go().
  Run(const Settings& settings, RunFolder* folder, bool resumes);

  /// Returns false if a signal stopped it early.
  bool go();

 private:
  template <class Work>
  void while_resuming(Work work) const {
    resumes_ ? at_place(checkpoint_path_, work) : work();
  }
  void start();
  /// It is null if a signal has reached any rank.
  nlohmann::ordered_json step(Progress& progress);
  void require_finite_weights() const;
  void keep_if_best(double nll);
  void save();
  void finish() const;

  const Settings& s_;
  const Ranks& ranks_ = s_.ranks;
  RunFolder* folder_;
  bool resumes_;
  fs::path checkpoint_path_ = fs::path(s_.out) / checkpoint_name;
  Checkpoint state_;
  Inputs inputs_;
  Feed feed_;
  std::unique_ptr<nn::Decoder> teacher_, student_;
  std::unique_ptr<Trainer> trainer_;
  Int saved_step_;
  std::future<std::vector<data::Batch>> next_batches_;
};

Run::Run(const Settings& settings, RunFolder* folder, bool resumes)
    : s_(settings),
      folder_(folder),
      resumes_(resumes),
      state_(resumes ? Checkpoint::load(checkpoint_path_) : Checkpoint{}),
      inputs_(s_, resumes ? &state_ : nullptr),
      feed_(s_, inputs_),
      saved_step_(state_.step) {
  require_room_to_train(inputs_, feed_.max_time(), s_);
  const Json recipe = inputs_.recipe(s_, Checkpoint::current_version);
  require_same_recipe(state_.recipe, state_.version == 1 ? inputs_.recipe(s_, 1) : recipe,
                      checkpoint_path_);
  state_.recipe = recipe;
  state_.files = inputs_.student_files;
  // The student of an older run is built without its padding token, which the saved one must have.
  if (const Json& pad = member(inputs_.student.given, "pad_token_id");
      state_.began_with == 1 && !pad.is_null()) {
    Json added = parse_object(state_.files.try_emplace("config.json", "{}").first->second);
    added["pad_token_id"] = pad;
    state_.files["config.json"] = added.dump();
  }
  if (folder_ != nullptr) folder_->require_room_for(state_.files, inputs_.source_files);

  if (inputs_.teacher) teacher_ = nn::Decoder::load(s_.teacher, s_.dtype, s_.device);
  while_resuming([&] {
    student_ = resumes_ ? resumed_student(s_, inputs_.student.given, state_)
                        : start_student(s_, inputs_.student);
    freeze(*student_, s_.freeze);
    trainer_ = std::make_unique<Trainer>(s_, *student_, teacher_.get(), state_.began_with);
  });
}

void Run::start() {
  ranks_.require_same_files(
      [&] { return fmt::format("{} {}", state_.recipe.dump(), state_.step); });
  trainer_->distribute();
  ranks_.on_all([&] {
    if (resumes_) while_resuming([&] { trainer_->restore(state_); });
    state_.model = state_.optimizer = state_.loss = {};  // This unmaps the file.
    // A mistake in the objective should show before anything is written.
    const NoGrad no_grad;
    with_memory_advice([&] { trainer_->loss_of(feed_.sample(), s_.objective); });
  });
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) std::signal(signal, finish_this_step);
  ranks_.on_first([&] { folder_->start(state_.step); });
  announce_device(s_);
  if (dist::Job::from_environment().launcher == dist::Launcher::mpirun)
    say("to save and stop, run kill -USR1 {}; after Ctrl-C mpirun leaves no time to save\n",
        getpid());
  feed_.announce();
  if (inputs_.held_out_rows) announce_packing(s_.eval_tokens, *inputs_.held_out_rows);
  if (state_.step > 0) say("resuming after step {}\n", state_.step);
}

nlohmann::ordered_json Run::step(Progress& progress) {
  const double began = progress.seconds();
  reset_peak_memory(s_.device);
  const bool stops = interrupted != 0;
  std::vector<data::Batch> parts;
  if (!stops) ranks_.attempt([&] { parts = next_batches_.get(); });
  double own = 0;
  for (const data::Batch& part : parts) own += static_cast<double>(part.counted);
  const std::vector<double> sums = ranks_.sum({own, stops ? 1.0 : 0.0});
  if (sums[1] > 0) return {};
  const double counted = sums[0];
  const bool on_policy = feed_.is_on_policy(state_.step);
  LossOptions objective = s_.objective;
  if (on_policy) objective.hard_weight = 0;  // The labels are the student's own draws.
  const double lr = nn::WarmupCosine{s_.lr, s_.warmup, s_.steps, s_.lr / 10}(state_.step++);
  if (state_.step < s_.steps) next_batches_ = feed_.start(state_.step, *student_);

  // This is the step's only wait for the device. Weights that went bad in it are never saved.
  const std::vector<double> found =
      trainer_->step(parts, counted, objective, lr).to_vector<double>();
  const double loss = found[0], hard = found[1], soft = found[2], grad_norm = found[4];
  if (!std::isfinite(loss + grad_norm)) {
    ranks_.on_first([&] {
      fail("step {}: the loss is {} and the gradient's norm {}; {}", state_.step, loss, grad_norm,
           folder_->what_stands());
    });
  }
  const double ended = progress.seconds(), rate = counted / (ended - began);
  const std::size_t peak = memory_stats(s_.device).peak_allocated_bytes;
  progress.show(state_.step, fmt::format("step {}/{}, loss {:.4f}, {:.0f} tokens a second, {} MiB",
                                         state_.step, s_.steps, loss, rate, peak >> 20));
  nlohmann::ordered_json record{{"step", state_.step},
                                {"loss", loss},
                                {"hard", hard},
                                {"soft", soft},
                                {"lr", lr},
                                {"grad_norm", grad_norm},
                                {"tokens", static_cast<Int>(counted)},
                                {"tokens_per_second", rate},
                                {"peak_bytes", peak},
                                {"seconds", ended}};
  if (s_.hidden_weight > 0) record["hidden"] = found[3];
  if (s_.on_policy > 0) record["on_policy"] = on_policy;
  return record;
}

void Run::require_finite_weights() const {
  ranks_.on_first([&] {
    for (const Tensor& p : student_->parameters()) {
      if (!std::isfinite(sum(p.detach() * 0).item<double>()))
        fail("step {}: a weight is not finite; {}", state_.step, folder_->what_stands());
    }
  });
}

void Run::keep_if_best(double nll) {
  if (!std::isfinite(nll) || !inputs_.held_out) return;
  // A resumed run may evaluate on other tokens, against which the earlier scores say nothing.
  const std::string scored_on =
      fmt::format("{} tokens of {}", s_.eval_max_tokens, inputs_.held_out->checksum());
  if (member(state_.best, "scored_on") == scored_on && member(state_.best, "nll") <= nll) return;
  require_finite_weights();
  if (ranks_.from_first([&] { return folder_->keeps_earlier_run(); }) != 0) save();
  ranks_.on_first([&] { folder_->save_best(*student_, state_.files); });
  // Only now may a checkpoint say so.
  state_.best = {{"nll", nll}, {"step", state_.step}, {"scored_on", scored_on}};
  saved_step_ = -1;
}

void Run::save() {
  if (state_.step == saved_step_) return;
  require_finite_weights();
  trainer_->store(state_);
  ranks_.on_first([&] { folder_->save(state_); });
  state_.optimizer = {};  // With several ranks, this is a copy.
  saved_step_ = state_.step;
}

void Run::finish() const {
  if (state_.step < s_.steps)
    return say("stopped after step {}; add --resume to go on\n", state_.step);
  folder_->finish(*student_, state_.files);
  fmt::print("{}: the student after {} steps\n", s_.out, state_.step);
  if (!state_.best.is_null()) {
    say("{}: the best on the held-out tokens, after {} steps\n",
        (fs::path(s_.out) / "best").native(), member(state_.best, "step").dump());
  }
}

bool Run::go() {
  start();
  Progress progress(state_.step, s_.steps);
  next_batches_ = feed_.start(state_.step, *student_);
  while (state_.step < s_.steps) {
    nlohmann::ordered_json record;
    with_memory_advice([&] { record = step(progress); },
                       s_.recompute
                           ? "a smaller --batch or --seq-len takes less"
                           : "a smaller --batch or --seq-len takes less, and so does --recompute");
    if (record.is_null()) break;
    if (inputs_.held_out && (state_.step % s_.eval_every == 0 || state_.step == s_.steps)) {
      progress.end_line();
      const double nll = score(*student_, nullptr, *inputs_.held_out, s_.eval_max_tokens, s_).nll;
      record.update({{"eval_nll", nll}, {"eval_perplexity", std::exp(nll)}});
      say("step {}: held-out perplexity {:.2f}\n", state_.step, std::exp(nll));
    }
    if (ranks_.is_first()) ranks_.attempt([&] { folder_->log(record); });
    if (record.contains("eval_nll")) keep_if_best(record["eval_nll"]);
    if (state_.step % s_.save_every == 0) save();
  }
  save();
  progress.end_line();
  ranks_.on_first([&] { finish(); });
  return state_.step == s_.steps;
}

}  // namespace

bool train(Settings s) {
  s.ranks.on_all([&] { check_flags(s); });
  if (s.warmup < 0) s.warmup = s.steps / 20;
  set_deterministic(s.deterministic);
  std::unique_ptr<RunFolder> folder;
  const Int resumes = s.ranks.from_first([&] {
    folder = std::make_unique<RunFolder>(s);
    return folder->resumes();
  });
  std::unique_ptr<Run> run;
  s.ranks.on_all([&] { run = std::make_unique<Run>(s, folder.get(), resumes != 0); });
  return run->go();
}

}  // namespace distill
