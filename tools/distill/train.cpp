#include <fusel/nn/models/saved_folder.h>

#include "evaluation.h"
#include "flags.h"
#include "memory_plan.h"
#include "progress.h"
#include "run_folder.h"
#include "signals.h"
#include "trainer.h"

#include <cmath>

namespace distill {
namespace {

using Record = nlohmann::ordered_json;

/// A resumed run may have some of these flags from its checkpoint, so CLI11 cannot check them.
void check_flags(const Settings& s) {
  const LossOptions &o = s.objective, usual;
  if (s.cache.empty() && s.tokens.empty()) {
    fail("train needs --cache or --tokens{}",
         s.resume ? "; there is no checkpoint in --out that says where they are" : "");
  }
  if (s.teacher.empty() && s.cache.empty() &&
      std::tie(o.divergence, o.beta, o.temperature, o.soft_weight, o.hard_weight) !=
          std::tie(usual.divergence, usual.beta, usual.temperature, usual.soft_weight,
                   usual.hard_weight)) {
    fail(
        "--divergence, --beta, --temperature, --soft-weight and --hard-weight need --teacher or "
        "--cache");
  }
  flags::require_a_term(o);
  if (std::isnan(s.hidden_weight + s.on_policy + s.epochs + s.save_minutes))
    fail("--hidden-weight, --on-policy, --epochs and --save-minutes must be numbers");
  if (s.teacher.empty() && s.hidden_weight + s.on_policy > 0)
    fail("--hidden-weight and --on-policy need --teacher");
  if (s.cache.empty() && !s.eval_cache.empty()) fail("--eval-cache needs --cache");
  if (s.flags.is_given(s.keep_layers) && !s.flags.is_set(s.student) && !s.resume)
    fail("--keep-layers needs --student");
  if (s.hidden_weight == 0 && !s.teacher_layers.empty())
    fail("--teacher-layers needs --hidden-weight");
  const nn::GenerateOptions& g = s.generation;
  if (s.on_policy == 0 && (s.flags.is_given(g.max_new_tokens) || s.flags.is_given(g.temperature) ||
                           s.flags.is_given(g.top_p)))
    fail("--max-new-tokens, --sample-temperature and --top-p need --on-policy");
  if (s.on_policy > 0 && o.soft_weight == 0)
    fail("--on-policy learns from the soft term alone, but --soft-weight is 0");
}

/// The checkpoint of a resumed run, whose settings it takes, or else an empty one.
Checkpoint first_state(Settings& s, bool resumes) {
  Checkpoint state{.recipe{.command = s.flags.command_hash()}};
  if (resumes) {
    const fs::path path = fs::path(s.out) / checkpoint_name;
    state = Checkpoint::load(path);
    at_place(path, [&] { s.flags.adopt(state.recipe.flags); });
  }
  check_flags(s);
  return state;
}

/// A run from its first check to its saved model.
class Run {
 public:
  /// Only the first rank has a `folder`. No rank waits for another until go().
  Run(Settings& settings, RunFolder* folder, bool resumes);

  /// Returns false if a signal stopped it early.
  bool go();

 private:
  template <class Work>
  void while_resuming(Work work) const {
    resumes_ ? at_place(fs::path(s_.out) / checkpoint_name, work) : work();
  }
  void start();
  void announce() const;
  void score_the_start();
  void take_steps();
  /// Returns false, without a step, if a signal has reached any rank.
  bool step(Progress& progress);
  Record record_of(const std::vector<double>& terms, double lr) const;
  /// On the held-out data, or else on the rows of one step. It is unset if there are neither.
  std::optional<Scores> score(const nn::Decoder& model) const;
  void evaluate();
  void write_record();
  void require_finite_weights() const;
  void save();
  void finish();

  Settings& s_;
  const Ranks& ranks_ = s_.ranks;
  RunFolder* folder_;
  bool resumes_;
  Checkpoint state_;
  Inputs inputs_;
  Feed feed_;
  std::optional<data::Batches> held_out_;
  std::unique_ptr<nn::Decoder> teacher_, student_;
  std::unique_ptr<Trainer> trainer_;
  std::optional<StopRequest> stop_;

  std::future<std::vector<data::Batch>> next_batches_;
  Record record_;  // This is the log's next line, until it is written.
  Int saved_step_;
  std::chrono::steady_clock::time_point saved_at_;
  bool save_is_due_ = false;
  std::optional<double> last_loss_;  // This is the last score of this command.
  double best_loss_ = std::numeric_limits<double>::infinity();
};

Run::Run(Settings& settings, RunFolder* folder, bool resumes)
    : s_(settings),
      folder_(folder),
      resumes_(resumes),
      state_(first_state(s_, resumes)),
      inputs_(s_, resumes ? &state_ : nullptr),
      feed_(s_, inputs_, resumes ? &state_ : nullptr),
      saved_step_(state_.step) {
  Int time = feed_.max_time();
  if (inputs_.held_out) {
    data::BatchOptions options = s_.batching(inputs_.student.vocab_size, s_.eval_max_tokens);
    options.disjoint = true;
    time = std::max(time, held_out_.emplace(*inputs_.held_out, options).max_time());
    s_.flags.choose(s_.eval_every, std::min<Int>(200, (s_.steps + 3) / 4));
  }
  require_positions(inputs_.student, "student", time, s_);
  if (inputs_.teacher) require_positions(*inputs_.teacher, "teacher", time, s_);
  plan_memory(s_, inputs_, feed_);
  set_deterministic(s_.deterministic);
  state_.recipe = {s_.flags.values(),
                   inputs_.hashes,
                   state_.recipe.command,
                   feed_.step_rows(),
                   inputs_.student.given.dump(),
                   state_.recipe.start};
  state_.files = nn::portable_tokenizer(inputs_.tokenizer, inputs_.student).files;
  if (folder_ != nullptr) folder_->require_room_for(state_.files, inputs_.tokenizer.files, s_);

  if (inputs_.teacher) teacher_ = nn::Decoder::load(s_.teacher, s_.dtype, s_.device);
  while_resuming([&] {
    student_ = inputs_.start ? inputs_.start->build(s_)
                             : nn::Decoder::from_state_dict(state_.recipe.config, state_.model,
                                                            s_.dtype, s_.device);
    student_->set_tokenizer(inputs_.tokenizer);
    freeze(*student_, s_.freeze);
    trainer_ = std::make_unique<Trainer>(s_, *student_, teacher_.get());
  });
}

void Run::start() {
  ranks_.require_same_files([&] {
    return to_text({state_.recipe.hashes, s_.flags.values(Role::recipe), state_.recipe.config,
                    state_.step, held_out_ ? checksum_of(held_out_->source()) : ""});
  });
  s_.batch = ranks_.from_first([&] { return s_.batch; });
  // The best model is scored anew, since a kill may have come between it and the checkpoint, and
  // the held-out data may have changed. The optimizer's state does not fill the device yet.
  if (held_out_ && ranks_.from_first([&] { return folder_->has_best(); }) != 0) {
    std::unique_ptr<nn::Decoder> best;
    ranks_.on_all(
        [&] { best = nn::Decoder::load(fs::path(s_.out) / "best", s_.dtype, s_.device); });
    best_loss_ = score(*best).value().loss;
  }
  trainer_->distribute();
  ranks_.on_all([&] {
    if (resumes_) while_resuming([&] { trainer_->restore(state_); });
    state_.model = state_.optimizer = state_.loss = {};  // This unmaps the file.
    // A mistake in the objective should show before anything is written.
    const NoGrad no_grad;
    with_memory_advice([&] {
      const Trainer::Terms first = trainer_->loss_of(feed_.sample(), s_.objective);
      if (resumes_ || !held_out_) return;
      const auto number = [](const Tensor& x) { return x.defined() ? x.item<double>() : 0; };
      record_ = record_of(
          {number(first.value), number(first.hard), number(first.soft), number(first.hidden), 0},
          0);
    });
  });
  stop_.emplace();
  ranks_.on_first([&] { folder_->start(state_.step); });
  saved_at_ = std::chrono::steady_clock::now();
  announce();
}

void Run::announce() const {
  announce_device(s_);
  const nn::ModelSpec& spec = inputs_.student;
  const std::optional<StudentStart>& start = inputs_.start;
  const std::string origin =
      !start ? fmt::format("resuming after step {}", state_.step)
      : !start->is_pretrained
          ? "new"
          : fmt::format("from {} of {} layers", s_.student, start->source_layers);
  say("student: {} layers of width {}, {} ids, {:.3g}M parameters, {}\n", spec.layers.size(),
      spec.hidden_size, spec.vocab_size, spec.parameter_count() / 1e6, origin);
  if (held_out_) announce_packing(*held_out_);
  feed_.announce();
  say("learning rate: {:.3g}, after a warm-up of {} steps\n", s_.lr, s_.warmup);
  if (!s_.cache.empty() && !s_.eval_tokens.empty())
    say("the best model goes by the labels of --eval-tokens; --eval-cache would bring the "
        "teacher\n");
}

std::optional<Scores> Run::score(const nn::Decoder& model) const {
  const Evaluator evaluator{s_, s_.batch, teacher_.get(), true};
  if (held_out_) return evaluator(model, *held_out_);
  if (feed_.batches() == nullptr) return {};
  return evaluator(model, *feed_.batches(), feed_.step_rows());
}

void Run::score_the_start() {
  const std::string scored_on = held_out_ ? fmt::format("{} tokens of {}", s_.eval_max_tokens,
                                                        checksum_of(held_out_->source()))
                                          : "one step";
  if (!resumes_) {
    evaluate();
    write_record();
    state_.recipe.start = {{"loss", last_loss_.value_or(NAN)}, {"scored_on", scored_on}};
  }
  if (member(state_.recipe.start, "scored_on") != scored_on) state_.recipe.start = {};
}

Record Run::record_of(const std::vector<double>& terms, double lr) const {
  Record record{{"step", state_.step},
                {"loss", terms[0]},
                {"hard", terms[1]},
                {"soft", terms[2]},
                {"lr", lr},
                {"grad_norm", terms[4]},
                {"tokens", 0},
                {"tokens_per_second", 0.0},
                {"peak_bytes", memory_stats(s_.device).peak_allocated_bytes},
                {"seconds", 0.0}};
  if (s_.hidden_weight > 0) record["hidden"] = terms[3];
  if (s_.on_policy > 0)
    record["on_policy"] = state_.step > 0 && feed_.is_on_policy(state_.step - 1);
  return record;
}

bool Run::step(Progress& progress) {
  const double began = progress.seconds();
  reset_peak_memory(s_.device);
  const bool stops = stop_.value().check();
  const bool is_due =
      std::chrono::steady_clock::now() - saved_at_ >= s_.save_minutes * std::chrono::minutes(1);
  std::vector<data::Batch> parts;
  if (!stops) ranks_.attempt([&] { parts = next_batches_.get(); });
  double own = 0;
  for (const data::Batch& part : parts) own += static_cast<double>(part.counted);
  const std::vector<double> sums = ranks_.sum({own, stops ? 1.0 : 0.0, is_due ? 1.0 : 0.0});
  if (sums[1] > 0) return false;
  save_is_due_ = sums[2] > 0;
  const double counted = sums[0];
  LossOptions objective = s_.objective;
  if (feed_.is_on_policy(state_.step))
    objective.hard_weight = 0;  // The labels are the student's own draws.
  const double lr = nn::WarmupCosine{s_.lr, s_.warmup, s_.steps, s_.lr / 10}(state_.step++);
  if (state_.step < s_.steps) next_batches_ = feed_.start(state_.step, *student_);

  // This is the step's only wait for the device. Weights that went bad in it are never saved.
  const std::vector<double> terms =
      trainer_->step(parts, counted, objective, lr).to_vector<double>();
  const double loss = terms[0], grad_norm = terms[4];
  if (!std::isfinite(loss + grad_norm)) {
    ranks_.on_first([&] {
      fail("step {}: the loss is {} and the gradient's norm {}; {}", state_.step, loss, grad_norm,
           folder_->what_stands());
    });
  }
  const double ended = progress.seconds(), rate = counted / (ended - began);
  record_ = record_of(terms, lr);
  record_.update(
      {{"tokens", static_cast<Int>(counted)}, {"tokens_per_second", rate}, {"seconds", ended}});
  progress.show(state_.step,
                fmt::format("step {}/{}, loss {:.4f}, {:.0f} tokens a second, {} MiB", state_.step,
                            s_.steps, loss, rate, record_["peak_bytes"].get<Int>() >> 20));
  return true;
}

void Run::evaluate() {
  const std::optional<Scores> scores = score(*student_);
  if (!scores) return;
  last_loss_ = scores->loss;
  if (!held_out_) return;
  record_.update({{"eval_loss", scores->loss},
                  {"eval_nll", scores->nll},
                  {"eval_perplexity", std::exp(scores->nll)}});
  std::string from_teacher;
  if (scores->kl && scores->agreement) {
    record_.update({{"eval_kl", *scores->kl}, {"eval_top1_agreement", *scores->agreement}});
    from_teacher =
        fmt::format("KL {:.4f}, top-1 agreement {:.1f}%, ", *scores->kl, 100 * *scores->agreement);
  }
  say("step {}: held-out {}perplexity {:.2f}\n", state_.step, from_teacher, std::exp(scores->nll));
  if (!(scores->loss < best_loss_)) return;
  require_finite_weights();
  best_loss_ = scores->loss;
  ranks_.on_first([&] { folder_->save_best(*student_); });
  if (state_.step > 0 && ranks_.from_first([&] { return folder_->has_own_checkpoint(); }) == 0)
    save();
}

void Run::write_record() {
  if (!record_.is_null() && ranks_.is_first()) ranks_.attempt([&] { folder_->log(record_); });
  record_ = {};
}

void Run::require_finite_weights() const {
  ranks_.on_first([&] {
    for (const Tensor& p : student_->parameters()) {
      if (!std::isfinite(sum(p.detach() * 0).item<double>()))
        fail("step {}: a weight is not finite; {}", state_.step, folder_->what_stands());
    }
  });
}

void Run::save() {
  write_record();
  if (state_.step == saved_step_) return;
  require_finite_weights();
  trainer_->store(state_);
  ranks_.on_first([&] { folder_->save(state_); });
  state_.optimizer = {};  // With several ranks, this is a copy.
  saved_step_ = state_.step;
  saved_at_ = std::chrono::steady_clock::now();
}

void Run::take_steps() {
  score_the_start();
  Progress progress(state_.step, s_.steps);
  next_batches_ = feed_.start(state_.step, *student_);
  while (state_.step < s_.steps) {
    bool stepped = false;
    with_memory_advice([&] { stepped = step(progress); },
                       s_.recompute
                           ? "a smaller --batch or --seq-len takes less"
                           : "a smaller --batch or --seq-len takes less, and so does --recompute");
    if (!stepped) break;
    if (state_.step == s_.steps || (held_out_ && state_.step % s_.eval_every == 0)) {
      progress.end_line();
      evaluate();
    }
    write_record();
    if (save_is_due_ || (s_.save_every && state_.step % *s_.save_every == 0)) save();
  }
}

void Run::finish() {
  if (state_.step < s_.steps)
    return say("stopped after step {}; to go on, run: fusel-distill train --resume --out {}\n",
               state_.step, s_.out);
  folder_->finish(*student_);
  fmt::print("{}: the student after {} steps\n", s_.out, state_.step);
  if (std::isfinite(best_loss_))
    say("{}: the best on the held-out data, with a loss of {:.4f}\n",
        (fs::path(s_.out) / "best").native(), best_loss_);
  const Json& first = member(state_.recipe.start, "loss");
  if (last_loss_ && first.is_number() && *last_loss_ > first.get<double>()) {
    say("warning: the student is worse than it began: its loss on {} rose from {:.4f} to {:.4f}; "
        "try a "
        "lower --lr, or more data\n",
        held_out_ ? "the held-out data" : "a sample of its data", first.get<double>(), *last_loss_);
  }
}

bool Run::go() {
  start();
  // The weights have learnt nothing from a file that has changed, so they are worth saving.
  try {
    take_steps();
  } catch (const FileChanged&) {
    if (ranks_.size() == 1) save();
    throw;
  } catch (const Reported& error) {
    if (error.file_changed) save();
    throw;
  }
  stop_.value().all_ranks_stop();
  save();
  ranks_.on_first([&] { finish(); });
  return state_.step == s_.steps;
}

}  // namespace

bool train(Settings& s) {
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
