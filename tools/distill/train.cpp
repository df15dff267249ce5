#include "command.h"

namespace distill {
namespace {

struct Train : Command {
  explicit Train(CLI::App& parent) : Command(parent, "train", "Distil from a teacher or a cache") {
    CLI::Option* teacher =
        path("--teacher", from.teacher, input, "DIR", "A model that teaches as the student learns");
    CLI::Option* tokens =
        path("--tokens", from.tokens, input, "FILE",
             "Token ids; without a teacher, the student learns the next token alone");
    path("--cache", from.cache, input, "DIR", "A teacher cache, which has its own tokens")
        ->excludes(teacher, tokens);
    path("--out", to.out, local, "DIR", "Gets the log, the checkpoint and the model")->required();
    CLI::Option* resumes =
        flag("--resume", to.resume, local, "Go on from the checkpoint in --out, with its settings");
    flag("--check", only_checks, local,
         "Only check the flags, the student's size and the tokenizers, and write nothing")
        ->excludes(resumes);
    flag("--overwrite", to.overwrite, local,
         "Replace the run in --out, at the new run's first checkpoint");
    add_teacher_dtype();
    add_student();
    add_loss();
    add_steps();
    number("--save-minutes", to.save_minutes, may_change, "Minutes between checkpoints", 0);
    size("--save-every", to.save_every, may_change, "Also save after this many steps");
    CLI::Option* held_out = path("--eval-tokens", from.eval_tokens, input, "FILE",
                                 "Held-out tokens, by which the model in --out/best is chosen");
    path("--eval-cache", from.eval_cache, input, "DIR", "A held-out cache, in place of those")
        ->excludes(held_out);
    size("--eval-every", to.eval_every, may_change,
         "Steps between evaluations (default: a quarter of the steps, and at most 200)");
    size("--eval-max-tokens", eval_max_tokens, may_change,
         "The most held-out tokens that an evaluation reads", 2, INT64_MAX);
  }

  void add_student() {
    training::StudentOptions& student = from.student;
    path(
        "--student", student.source, input, "PATH",
        "A model's folder, or a config.json to start from scratch. Without it the student is a new "
        "Llama, by default of 6 layers of width 512, with a head for each 64 of that");
    CLI::Option* named =
        value("--keep-layers", student.keep_layers, recipe,
              "Keep just these of --student's layers, as they are, as in 0,1,28,29")
            ->delimiter(',');
    for (CLI::Option* pruning : add_size(student.shape)) pruning->excludes(named);
    value("--freeze", freeze, recipe,
          "Do not train the parameters that have this in their name, as in embed_tokens or "
          "'layers.[0-3]'")
        ->type_name("PATTERN");
    size("--vocab-size", student.vocab_size, recipe,
         "The ids that the student has (default: those that both models have)");
    add_tokenizer(student.tokenizer);
  }

  void add_loss() {
    LossOptions& o = loss.objective;
    flags::add_objective(app, o, loss.tail,
                         [&](CLI::Option* option, auto& field) { add(option, field, recipe); });
    value("--label-smoothing", o.label_smoothing, recipe, "The label smoothing of the hard term");
    value("--z-loss", o.z_loss, recipe, "The factor of logsumexp² in the hard term");
    number("--hidden-weight", loss.hidden_weight, recipe,
           "The weight of a cosine term between the two models' hidden states", 0);
    value("--teacher-layers", loss.teacher_layers, recipe,
          "The teacher's layer for each of the student's, in that term (default: the one that it "
          "came from, or that is as deep)")
        ->delimiter(',');
    number("--on-policy", steps.on_policy, recipe,
           "The share of the steps in which the student writes the last turn, and the teacher "
           "scores it",
           0, 1);
    size("--max-new-tokens", steps.max_new_tokens, recipe,
         "The most tokens in such a turn (default: those of the data's longest)");
    add_sampling("--sample-temperature", steps.temperature, steps.top_p);
    choice("--method", o.method, may_change, {Method::fused, Method::dense},
           "How the loss is computed");
    size("--chunk-rows", o.chunk_rows, may_change,
         "The rows of logits that the loss holds at once (default: chosen for the device)");
  }

  void add_steps() {
    add_rows();
    CLI::Option* epochs =
        number("--epochs", steps.epochs, may_change, "The passes over the data", 1e-9, 1e9);
    size("--steps", steps.steps, may_change, "The optimizer's steps (default: from --epochs)", 1,
         INT32_MAX)
        ->excludes(epochs);
    CLI::Option* accumulate =
        size("--accumulate", steps.accumulate, may_change, "The batches in a step", 1, 1 << 16);
    size("--step-tokens", steps.step_tokens, recipe,
         "The tokens in a step, over all ranks (default: from --batch, or else 16384 for each "
         "rank, and fewer if a pass would have under 100 steps)",
         1, INT32_MAX)
        ->excludes(accumulate);
    value("--lr", adamw.lr, recipe,
          "The peak learning rate (default: from the student's width and start)");
    value("--schedule", schedule, recipe,
          "After the warm-up, the rate falls to a tenth along a cosine, or is constant, or is "
          "constant until it falls over the last fifth of the steps")
        ->check(CLI::IsMember({"cosine", "constant", "wsd"}))
        ->capture_default_str();
    size("--warmup", warmup, recipe,
         "The steps over which the learning rate rises (default: a twentieth)", 0, INT32_MAX);
    value("--weight-decay", adamw.weight_decay, recipe,
          "AdamW's weight decay, for the matrices only");
    number("--clip", clip, recipe, "The gradient's largest norm", 1e-9);
    value("--seed", steps.seed, recipe,
          "The seed of new weights, of the rows' order and of sampling");
    flag("--recompute", recompute, may_change,
         "Keep only each layer's input, and run the layer again in backward, to save memory "
         "(default: if one row would not fit otherwise)");
    flag("--deterministic", deterministic, may_change,
         "Give the same bits on every run, on a GPU too");
  }

  /// A resumed run may have some of these flags from its checkpoint, so CLI11 cannot check them.
  void check_flags(bool resumes) const {
    const auto refuse_if = [](bool is_wrong, const std::string& message) {
      if (is_wrong) throw Error(message);
    };
    const LossOptions &o = loss.objective, usual;
    refuse_if(
        from.cache.empty() && from.tokens.empty(),
        fmt::format("train needs --cache or --tokens{}",
                    to.resume ? "; there is no checkpoint in --out that says where they are" : ""));
    const auto soft_term = [](const LossOptions& x) {
      return std::tie(x.divergence, x.beta, x.temperature, x.soft_weight, x.hard_weight);
    };
    refuse_if(from.teacher.empty() && from.cache.empty() && soft_term(o) != soft_term(usual),
              "--divergence, --beta, --temperature, --soft-weight and --hard-weight need --teacher "
              "or --cache");
    flags::require_a_term(o);
    refuse_if(std::isnan(loss.hidden_weight + steps.on_policy + steps.epochs + to.save_minutes),
              "--hidden-weight, --on-policy, --epochs and --save-minutes must be numbers");
    refuse_if(from.teacher.empty() && loss.hidden_weight + steps.on_policy > 0,
              "--hidden-weight and --on-policy need --teacher");
    refuse_if(from.teacher.empty() && job.fp8_teacher, "--teacher-dtype needs --teacher");
    refuse_if(from.cache.empty() && !from.eval_cache.empty(), "--eval-cache needs --cache");
    refuse_if(!resumes && from.student.source.empty() &&
                  (is_given(from.student.keep_layers) || from.student.shape.size),
              "--keep-layers and --size need --student");
    refuse_if(loss.hidden_weight == 0 && !loss.teacher_layers.empty(),
              "--teacher-layers needs --hidden-weight");
    refuse_if(steps.on_policy == 0 && (is_given(steps.max_new_tokens) ||
                                       is_given(steps.temperature) || is_given(steps.top_p)),
              "--max-new-tokens, --sample-temperature and --top-p need --on-policy");
    refuse_if(steps.on_policy > 0 && o.soft_weight == 0,
              "--on-policy learns from the soft term alone, but --soft-weight is 0");
  }

  /// Takes the checkpoint's flags, and the size of its steps.
  void resume(const training::Checkpoint& checkpoint) {
    const std::string place = to.out + "/checkpoint.safetensors";
    Json stored = Json::parse(checkpoint.recipe, nullptr, false);
    if (!stored.contains("flags") || !stored["flags"].is_object() ||
        !stored["step_rows"].is_number_integer())
      throw Error(place + ": it has no flags of fusel-distill");
    adopt(place, stored["flags"]);
    Json later = values(true);
    for (const char* name : {"--batch", "--accumulate"})
      later.erase(name);  // A step stays as it is.
    asked_for = stored["given"].is_object() ? updated(stored["given"], later) : Json();
    const Int rows = stored["step_rows"];
    steps.step_rows = rows;
    if (!is_given(job.batch_size) || steps.step_tokens) return;
    // A smaller --batch alone only divides a step further, as when memory has run out.
    const bool is_whole = is_given(steps.accumulate);
    const Int asked =
        job.ranks.size() * job.batch_size.value_or(1) * (is_whole ? steps.accumulate : 1);
    if (is_whole ? rows == asked : rows % asked == 0) return;
    throw Error(
        fmt::format("{}: the run began with another --batch: a step had {} rows, but the "
                    "ranks × --batch × --accumulate are {}",
                    to.out, rows, asked));
  }

  void open_inputs(const training::Checkpoint* resumed) {
    if (from.student.shape.size && from.student.source.empty() && resumed == nullptr &&
        !from.teacher.empty())
      choose(from.student.source, from.teacher);
    check_flags(resumed != nullptr);
    training::InputOptions asked = from;
    if (resumed != nullptr && !is_given(from.student.source))
      asked.student.source.clear();  // It may be gone.
    asked.token_bits = job.token_bits;
    asked.seq_len = job.seq_len;
    asked.fp8_teacher = job.fp8_teacher;
    asked.allow_tokenizer_mismatch = job.allow_tokenizer_mismatch;
    inputs = std::make_unique<training::Inputs>(asked, resumed);
  }

  /// Checks the inputs, and chooses each flag that has no value yet. It loads no model.
  void plan(const training::Checkpoint* resumed) {
    asked_for = values(true);
    asked_for["--dtype"] = to_string(job.dtype);  // Its default depends on the machine.
    if (!from.student.tokenizer.empty())
      asked_for["--tokenizer"] = std::filesystem::absolute(from.student.tokenizer);
    if (resumed != nullptr) resume(*resumed);
    open_inputs(resumed);
    if (const auto* cache = std::get_if<data::TeacherCache>(&inputs->source))
      choose(loss.objective.temperature, cache->info().temperature);
    inputs->require_cache_fits(loss.objective.temperature, to.out);
    loss.objective.vocab_size = steps.vocab_size = inputs->vocab_size();

    steps.device = job.device;
    steps.seq_len = job.seq_len;
    steps.batch_size = job.batch_size;
    steps.max_seq_len = inputs->max_positions();
    if (inputs->held_out)
      steps.min_seq_len = data::default_seq_len(*inputs->held_out, eval_max_tokens);
    loader = std::make_unique<training::DataLoader>(inputs->source, steps);
    inputs->require_positions(loader->max_time(), loader->seq_len());
    choose(job.seq_len, loader->seq_len());
    choose(adamw.lr, inputs->learning_rate(*loader));
    if (steps.on_policy > 0) choose(steps.max_new_tokens, loader->max_new_tokens());
    choose(steps.steps, loader->steps());
    choose(warmup, loader->steps() / 20);
    if (inputs->held_out) choose(to.eval_every, training::default_eval_every(loader->steps()));
    memory =
        inputs->plan_memory(*loader, {job.dtype, job.device, loss.objective.method, !freeze.empty(),
                                      loss.hidden_weight > 0, job.batch_size,
                                      is_set(recompute) ? std::optional(recompute) : std::nullopt});
  }

  int run() override {
    const dist::Ranks& ranks = job.ranks;
    if (only_checks) {
      ranks.on_first([&] {
        open_inputs(nullptr);
        fmt::print("{}", inputs->describe());
      });
      return 0;
    }
    to.command = to_text(values(true));
    to.inputs = {from.teacher, from.student.source, from.student.tokenizer, from.cache,
                 from.eval_cache};
    training::OpenRun open(to, ranks);
    ranks.on_all([&] { plan(open.resumed ? &*open.resumed : nullptr); });
    loader->set_batch_size(ranks.from_first([&] { return memory.batch_size; }));
    to.hashes = inputs->hashes;

    std::optional<data::Batches> held_out;
    std::unique_ptr<training::DataLoader> rollouts;
    std::unique_ptr<nn::Decoder> teacher, student;
    std::unique_ptr<training::Distillation> objective;
    std::unique_ptr<nn::AdamW> optimizer;
    ranks.on_all([&] {
      if (inputs->held_out)
        rollouts = loader->held_out_rollouts(*inputs->held_out, eval_max_tokens);
      to.held_out_rollouts = rollouts.get();
      if (inputs->held_out && !rollouts) {
        to.held_out = &held_out.emplace(*inputs->held_out,
                                        data::BatchOptions{.batch_size = loader->batch_size(),
                                                           .seq_len = loader->seq_len(),
                                                           .vocab_size = inputs->vocab_size(),
                                                           .device = job.device,
                                                           .max_tokens = eval_max_tokens,
                                                           .disjoint = true});
        inputs->require_positions(to.held_out->max_time(), loader->seq_len());
      }
      set_deterministic(deterministic);
      manual_seed(steps.seed);
      student = inputs->make_student(job.dtype, job.device);
      teacher = inputs->load_teacher(job.dtype, job.device);
      if (!open.resumed) from.student = inputs->student();
      if (loss.hidden_weight > 0) choose(loss.teacher_layers, inputs->teacher_layers());
      student->set_options({.recompute = memory.recompute});
      training::freeze(*student, freeze);
      objective = std::make_unique<training::Distillation>(*student, teacher.get(), loss);
      optimizer = training::make_adamw({student.get(), objective.get()}, adamw);
    });
    ranks.require_same(
        [&] { return to_text(from.student.keep_layers); },
        "it has ranked the layers otherwise than rank 0; run fusel-distill prune first");
    to.recipe =
        to_text({{"flags", values()}, {"given", asked_for}, {"step_rows", loader->step_rows()}});
    to.config = to_toml(Json::parse(to_text(asked_for)));

    std::string said =
        inputs->describe() + (held_out ? training::describe_packing(*held_out) : "") +
        loader->describe() +
        fmt::format("learning rate: {:.3g}, after a warm-up of {} steps\n", adamw.lr, warmup);
    if (memory.recompute) said += "with --recompute, each layer runs again in backward\n";
    if (!from.cache.empty() && !from.eval_tokens.empty())
      said +=
          "the best model goes by the labels of --eval-tokens; --eval-cache would bring the "
          "teacher\n";
    to.on_start = [&] {
      job.on_start();
      std::cerr << said;
    };
    const Int last = loader->steps();
    training::TrainerOptions options{nn::WarmupCosine{adamw.lr, warmup, last, adamw.lr / 10}, clip,
                                     objective.get(), ranks};
    if (const Int decay = schedule == "wsd" ? last / 5 : 0; schedule != "cosine")
      options.schedule = nn::WarmupStableDecay{adamw.lr, warmup, last, decay, adamw.lr / 10};
    training::Trainer trainer(*student, *optimizer, std::ref(*objective), options);
    const training::Outcome outcome = training::fit(trainer, *loader, to, std::move(open));
    if (ranks.is_first() && outcome.finished) {
      fmt::print("{}: the student after {} steps\n", to.out, outcome.step);
    } else if (ranks.is_first()) {
      std::cerr << fmt::format(
          "stopped after step {}; to go on, run: fusel-distill train --resume --out {}\n",
          outcome.step, to.out);
    }
    return outcome.finished ? 0 : 130;
  }

  training::InputOptions from;
  training::DistillationOptions loss;
  training::DataLoaderOptions steps;
  training::RunOptions to;
  nn::AdamWOptions adamw{.beta2 = 0.95, .weight_decay = 0.1};
  std::vector<std::string> freeze;
  std::string schedule = "cosine";
  Int warmup = 0, eval_max_tokens = 1 << 16;
  double clip = 1;
  bool recompute = false, deterministic = false, only_checks = false;
  Json asked_for;  // The flags that the run was given, by this command or by earlier ones.

  std::unique_ptr<training::Inputs> inputs;
  std::unique_ptr<training::DataLoader> loader;
  training::MemoryPlan memory{};
};

}  // namespace

void add_train_command(CLI::App& app, Commands& all) {
  all.push_back(std::make_unique<Train>(app));
}

}  // namespace distill
