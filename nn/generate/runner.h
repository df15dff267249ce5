#pragma once

#include <fusel/nn/models/network.h>
#include <fusel/tensor/detail/graphs.h>

namespace fusel::nn {

struct Sequence {
  Int length() const { return std::ssize(tokens); }

  std::uint64_t number;
  Int index, prompt_length;
  std::vector<Int> tokens;  // the prompt, and the answer so far
  /// Some RoPEs go by a sequence's length. The tokens before this one are turned as for this
  /// length.
  Int rope_length;
  std::vector<Int> blocks{};  // of the cache, which has all its tokens but the last
  Int place = 0;              // among the states that are kept for each running sequence
};

/// The device's side of the engine. It holds the cache, and runs the model on it.
class Runner {
 public:
  /// It decodes up to `sequences` at once, of up to `longest` tokens each.
  Runner(const Decoder& model, const GenerateOptions& options, Int blocks, Int sequences,
         Int longest);

  /// Fills the cache for sequences that have just been given their blocks.
  void prefill(std::span<const Sequence> sequences) const;
  /// Draws [steps, sequences] tokens, and waits for the device once. After logits that are not
  /// finite, a token is -1. There are at most cache_block steps.
  std::vector<Int> decode(std::span<const Sequence> sequences, Int steps);

 private:
  Tensor on_device(const std::vector<Int>& values, const Shape& shape) const;
  void write_lists(const Tensor& to, const std::vector<const Sequence*>& rows,
                   std::vector<Int> Sequence::* list) const;
  void forget_graphs_of_moved_weights();
  void step(Int rows) const;
  void sample(const Tensor& logits) const;

  const Decoder::Network& network_;
  const GenerateOptions& options_;
  Device device_;
  Int longest_;
  Sequence idle_;  // It fills up a batch, and has the last block and place to itself.
  std::vector<LayerState> states_;
  std::vector<std::pair<Tensor, void*>> weights_;  // each with the address that the graphs read
  // A step reads and writes the first rows of these.
  Tensor ids_;      // [sequences, 1]: the tokens that were drawn last
  Tensor indices_;  // [5, sequences, 1]: positions, lengths, slots, random streams and places
  Tensor table_;    // [sequences, blocks]
  Tensor history_;  // [sequences, longest], for a repetition penalty
  Graphs graphs_;
};

}  // namespace fusel::nn
