// The loop of minimal.cpp on several ranks, as in `mpirun -n 2 fusel-data-parallel`, or under
// `torchrun --no-python` or `srun`. The numbered lines are all that is new.

#include <fusel/fusel.h>

#include <iostream>

using namespace fusel;

struct Model : nn::Module {
  nn::Embedding embed;
  nn::Linear output;

  Model(std::int64_t vocab, std::int64_t width) : embed(vocab, width), output(width, vocab) {
    register_module("embed", embed);
    register_module("output", output);
  }
  Head head(const Tensor& tokens) const { return output.head(gelu(embed(tokens))); }
};

int main() {
  const auto world = dist::Communicator::world();  // 1. Join the other ranks.
  const Device device = world.device();            // 2. Each has a GPU of its own.
  const std::int64_t vocab = 2000;
  manual_seed(0);
  Model teacher(vocab, 64), student(vocab, 32);
  teacher.to(device);
  student.to(device);
  nn::AdamW optimizer(student.parameters(), {.lr = 1e-2});
  optimizer.distribute(world);    // 3. Average the gradients, and shard the state.
  manual_seed(1 + world.rank());  // 4. Each rank draws its own data.

  for (int step = 0; step <= 200; ++step) {
    const Tensor tokens = randint(0, vocab, {8, 64}, DType::i64, device);
    const Loss loss = distill(student.head(tokens), teacher.head(tokens),
                              {.divergence = Divergence::jsd, .temperature = 0.5});
    optimizer.zero_grad();
    loss.value.backward();
    optimizer.step();
    if (step % 50 == 0 && world.rank() == 0)  // 5. One rank reports.
      std::cout << "step " << step << ": " << loss.value.item<double>() << '\n';
  }
}
