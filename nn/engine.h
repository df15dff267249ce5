#pragma once
// Generation for prompts that come and go. Decoder::generate() is the short way to use it.

#include <fusel/nn/decoder.h>

namespace fusel::nn {

struct Answer {
  std::uint64_t prompt;  ///< its number
  std::int64_t index;    ///< among that prompt's answers
  std::vector<std::int64_t> tokens;
};

/// Continuous batching: a sequence that ends gives its place and its cache to the next in the
/// queue. The engine reads the model's own weights, and holds its cache until it is destroyed.
class Engine {
 public:
  /// It takes the memory for up to `sequences` at once, whose prompts are no longer than
  /// `longest_prompt`. It does not read `first_prompt` and `num_answers`.
  Engine(const Decoder& model, const GenerateOptions& options, std::int64_t sequences,
         std::int64_t longest_prompt);
  ~Engine();

  /// The most sequences that it runs at once, and those that are running or waiting.
  std::int64_t batch_size() const;
  std::int64_t size() const;

  /// The draws depend on the seed, `number`, `index` and the position alone.
  void submit(std::uint64_t number, std::vector<std::int64_t> prompt, std::int64_t index = 0);
  /// Starts the sequences that now have room, draws a few tokens for each, and returns the answers
  /// that have ended.
  std::vector<Answer> step();

 private:
  struct Scheduler;
  std::unique_ptr<Scheduler> scheduler_;
};

}  // namespace fusel::nn
