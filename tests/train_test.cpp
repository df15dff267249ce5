// tests/python tries the same through fusel-distill, and on several ranks.

#include "support.h"

#include <csignal>
#include <fstream>

namespace fusel::test {
namespace {

using Int = std::int64_t;

struct Bigrams : nn::Module {
  nn::Embedding embed{12, 8};
  nn::Dropout drop;

  explicit Bigrams(double dropout) : drop(dropout) {
    register_module("embed", embed);
    register_module("drop", drop);
  }
  training::Terms operator()(const data::Batch& batch, double divisor) const {
    const Head head = embed.head(drop(embed(batch.tokens)));
    const Tensor loss = cross_entropy(head, batch.labels, {.divisor = divisor}).value;
    return {loss, {{"twice", 2 * loss}}};
  }
};

/// A user's whole program, with a module of their own.
struct Program {
  explicit Program(const data::Source& source, training::DataLoaderOptions options = {.steps = 12},
                   double dropout = 0.2)
      : model((manual_seed(1), dropout)), loader(source, in_short_rows(options)) {}

  static training::DataLoaderOptions in_short_rows(training::DataLoaderOptions options) {
    options.seq_len = 8;
    options.step_rows = 6;
    return options;
  }
  training::Outcome fit(const training::RunOptions& options) {
    return training::fit(trainer, loader, options);
  }

  Bigrams model;
  training::DataLoader loader;
  std::function<void()> in_each_loss = [] {};
  std::unique_ptr<nn::AdamW> optimizer = training::make_adamw({&model}, {.lr = 0.05});
  training::Trainer trainer{model, *optimizer, [this](const data::Batch& batch, double divisor) {
                              in_each_loss();
                              return model(batch, divisor);
                            }};
};

class Training : public InFolder {
 protected:
  std::string out(const char* name) const { return folder / name; }
  Values saved_table(const char* name) const {
    return values(load_safetensors(folder / name).tensors.at("embed.weight"));
  }
  std::vector<std::string> log_of(const char* name) const {
    std::ifstream file(folder / name / "log.jsonl");
    std::vector<std::string> lines;
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    return lines;
  }

  const data::TokenFile tokens{stored / "runs-v1/tokens.bin"};
  const std::string teacher = stored / "runs-v1/teacher",
                    documents = stored / "documents/documents-v1.safetensors";
};

TEST_F(Training, AStepIsTheSameHoweverItIsDivided) {
  Program whole(tokens, {}, 0), parts(tokens, {.batch_size = 2}, 0);
  const auto batches = parts.loader.batches(0, parts.model);
  ASSERT_EQ(batches.size(), 3);
  const double before = training::evaluate(std::cref(parts.model), batches).terms.at("loss");
  const training::StepStats a = whole.trainer.step(whole.loader.batches(0, whole.model)),
                            b = parts.trainer.step(batches);
  EXPECT_EQ(b.tokens, 48);
  EXPECT_TRUE(close(Values{b.terms.at("loss"), b.terms.at("twice"), b.grad_norm, before},
                    {a.terms.at("loss"), 2 * before, a.grad_norm, a.terms.at("loss")}, 1e-5));
  EXPECT_TRUE(close(parts.model.embed.weight, values(whole.model.embed.weight), 1e-4, 1e-5));
}

TEST_F(Training, AModuleWithDropoutResumesToTheSameBits) {
  const data::Batches held_out(tokens, {.seq_len = 8});
  training::RunOptions options{
      .out = out("whole"), .resume = true, .save_every = 4, .held_out = &held_out};
  const training::Outcome whole = Program(tokens).fit(options);
  EXPECT_TRUE(whole.finished);
  EXPECT_NE(log_of("whole").back().find("eval_twice"), std::string::npos);

  options.out = out("cut");
  Program cut(tokens);
  cut.in_each_loss = [&] {
    if (cut.trainer.steps_taken() == 7) throw Error("a power cut");
  };
  EXPECT_TRUE(throws([&] { cut.fit(options); }, {"a power cut"}));
  EXPECT_EQ(training::Checkpoint::load(out("cut")).step, 4);
  EXPECT_EQ(Program(tokens).fit(options).best_loss, whole.best_loss);
  EXPECT_EQ(saved_table("cut"), saved_table("whole"));
  EXPECT_EQ(saved_table("cut/best"), saved_table("whole/best"));
  EXPECT_EQ(log_of("cut").size(), 13);
}

TEST_F(Training, ARunGoesOnOnlyAsItBegan) {
  Program(tokens).fit({.out = out("run"), .hashes{{"margin", "1"}}});
  const Values before = saved_table("run");
  const auto again = [&](training::DataLoaderOptions steps, const char* margin,
                         bool resume = true) {
    Program(tokens, steps).fit({.out = out("run"), .resume = resume, .hashes{{"margin", margin}}});
  };
  EXPECT_TRUE(throws([&] { again({.steps = 12}, "1", false); }, {"not empty"}));
  EXPECT_TRUE(throws([&] { again({.steps = 12}, "2"); }, {"another margin"}));
  EXPECT_TRUE(throws([&] { again({.steps = 12, .seed = 5}, "1"); }, {"another", "data"}));
  EXPECT_TRUE(throws([&] { again({.steps = 11}, "1"); }, {"not cut to 11"}));
  EXPECT_EQ(saved_table("run"), before);
  again({.steps = 14}, "1");
  EXPECT_EQ(log_of("run").size(), 14);
}

TEST_F(Training, ALossThatIsNotFiniteLeavesTheLastCheckpoint) {
  Program program(tokens);
  program.in_each_loss = [&] {
    if (program.trainer.steps_taken() == 5) program.model.embed.weight.detach().fill_(inf);
  };
  EXPECT_TRUE(throws([&] { program.fit({.out = out("run"), .save_every = 2}); },
                     {"step 6", "the last checkpoint stands"}));
  EXPECT_EQ(training::Checkpoint::load(out("run")).step, 4);
}

TEST_F(Training, WhatACheckpointOrTheLogWouldLoseIsRefused) {
  Program program(tokens);
  nn::Linear extra(2, 2);
  const auto both = training::make_adamw({&program.model, &extra}, {});
  EXPECT_TRUE(throws([&] { training::Trainer(program.model, *both, {}); }, {"auxiliary"}));
  const auto fit_with = [&](const std::string& term, const char* name, Int steps) {
    Program run(tokens, {.steps = steps});
    training::Trainer trainer(run.model, *run.optimizer,
                              [&](const data::Batch& batch, double divisor) {
                                const Tensor loss = run.model(batch, divisor).loss;
                                return training::Terms{loss, {{term, loss}}};
                              });
    return training::fit(trainer, run.loader, {.out = out(name), .resume = true}).step;
  };
  EXPECT_TRUE(throws([&] { fit_with("step", "clash", 1); }, {"step", "the log"}));
  for (const Int steps : {1, 2}) EXPECT_EQ(fit_with(std::string(2000, 'x'), "long", steps), steps);
}

TEST_F(Training, ASignalStopsOneRunWithACheckpoint) {
  Program stopped(tokens);
  stopped.in_each_loss = [&] {
    if (stopped.trainer.steps_taken() == 2) std::raise(SIGUSR1);
  };
  EXPECT_FALSE(stopped.fit({.out = out("run")}).finished);
  EXPECT_EQ(training::Checkpoint::load(out("run")).step, 3);
  EXPECT_TRUE(Program(tokens).fit({.out = out("run"), .resume = true}).finished);
  EXPECT_EQ(std::signal(SIGUSR1, SIG_DFL), SIG_DFL);
}

TEST_F(Training, ADistillationWithRolloutsAndAHiddenTermIsSavedAndExported) {
  training::Inputs inputs(
      {.teacher = teacher, .tokens = documents, .student{.shape{.layers = 2, .width = 4}}});
  const auto model = inputs.load_teacher(DType::f32, {}),
             student = inputs.make_student(DType::f32, {});
  training::DataLoader loader(inputs.source, {.steps = 6, .seq_len = 8, .on_policy = 0.5});
  training::Distillation loss(*student, model.get(),
                              {.objective{.hard_weight = 1},
                               .hidden_weight = 1,
                               .teacher_layers = inputs.teacher_layers()});
  const auto optimizer = training::make_adamw({student.get(), &loss}, {.lr = 0.01});
  training::Trainer trainer(*student, *optimizer, std::ref(loss), {.auxiliary = &loss});
  const double before =
      training::score_model({.model = teacher, .tokens = documents}, teacher).terms.at("kl");
  EXPECT_NEAR(before, 0, 1e-6);
  training::fit(trainer, loader, {.out = out("run")});
  EXPECT_NE(log_of("run")[1].find(R"("on_policy":true)"), std::string::npos);
  for (const int step : {0, 1})  // Only a rollout has no hard term.
    EXPECT_EQ(log_of("run")[step].find(R"("hard":0.0,)") != std::string::npos, step == 1);
  EXPECT_TRUE(training::Checkpoint::load(out("run")).auxiliary.contains("hidden_projection"));
  EXPECT_EQ(training::export_model({.run = out("run"), .out = out("model")}), 6);
  const Tensor ids = view(arange(4), {1, 4});
  EXPECT_EQ(values(nn::Decoder::load(out("model"))->logits(ids)), values(student->logits(ids)));
}

TEST_F(Training, ACacheTeachesAsItsTeacherDoes) {
  training::make_cache({.model = teacher, .tokens = documents}, {.out = out("cache"), .top_k = 12});
  training::Inputs inputs({.cache = out("cache"), .student{.shape{.layers = 1, .width = 4}}});
  const auto student = inputs.make_student(DType::f32, {}), model = nn::Decoder::load(teacher);
  const auto soft = [&](const data::Source& source, const nn::Decoder* live) {
    const training::Distillation loss(*student, live, {});
    return training::evaluate(std::cref(loss), data::Batches(source, {})).terms.at("soft");
  };
  EXPECT_NEAR(soft(inputs.source, nullptr), soft(data::TokenFile(documents), model.get()), 1e-5);
}

TEST_F(Training, CompletionsAreWrittenOnce) {
  const auto write_them = [&](Int length) {
    return training::write_completions(
        {.model = teacher, .tokens = documents},
        {.out = out("lines"), .generation{.max_new_tokens = length}});
  };
  EXPECT_EQ(write_them(2).tokens, 6);
  EXPECT_EQ(write_them(2).sequences, 3);
  EXPECT_TRUE(throws([&] { write_them(3); }, {"another command"}));
}

TEST_F(Training, EachVersionOfACheckpointHasItsStateByName) {
  for (const char* run : {"runs-v1/llama/interrupted", "checksums/run-v2", "run-v3"}) {
    const training::Checkpoint found = training::Checkpoint::load(stored / run);
    EXPECT_EQ(found.step, 4) << run;
    const auto model = nn::Decoder::from_state_dict(found.config, found.model);
    for (const auto& [name, p] : model->named_parameters())
      EXPECT_EQ(found.optimizer.at(name + ".moment1").shape(), p.shape()) << run << name;
  }
}

}  // namespace
}  // namespace fusel::test
