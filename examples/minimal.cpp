// Distils a wide model into a narrow one. Neither's logits are ever held whole.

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
  const Device device = Device::best();
  const std::int64_t vocab = 2000;
  manual_seed(0);
  Model teacher(vocab, 64), student(vocab, 32);
  teacher.to(device);
  student.to(device);
  nn::AdamW optimizer(student.parameters(), {.lr = 1e-2});

  for (int step = 0; step <= 200; ++step) {
    const Tensor tokens = randint(0, vocab, {8, 64}, DType::i64, device);
    // The teacher gets no gradient. Add `.method = Method::dense` to run the plain definition.
    const Loss loss = distill(student.head(tokens), teacher.head(tokens),
                              {.divergence = Divergence::jsd, .temperature = 0.5});
    optimizer.zero_grad();
    loss.value.backward();
    optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": " << loss.value.item<double>() << '\n';
  }
  std::cout << "peak memory: " << (memory_stats(device).peak_allocated_bytes >> 20) << " MiB\n";
}
