// fusel-forward CONFIG BATCH LENGTH times a model's forward pass up to its head, in bf16 with
// random weights. It spares bench/mixture.py writing a checkpoint of 60 GB.

#include <fusel/fusel.h>

#include <algorithm>
#include <iostream>

int main(int argc, char** argv) try {
  using namespace fusel;
  if (argc != 4) throw Error("usage: fusel-forward CONFIG_JSON BATCH LENGTH");
  const Device device = Device::best();
  const nn::Decoder model(argv[1], DType::bf16, device);
  const Tensor tokens =
      randint(0, model.vocab_size(), {std::stoi(argv[2]), std::stoi(argv[3])}, DType::i64, device);
  const NoGrad no_grad;
  reset_peak_memory(device);
  std::vector<double> times;
  for (int i = 0; i < 9; ++i) {
    const Event start(current_stream(device));
    model.head(tokens);
    const Event end(current_stream(device));
    synchronize(device);
    times.push_back(elapsed_ms(start, end));
  }
  std::ranges::sort(times);
  std::cout << times[times.size() / 2] << ' ' << (memory_stats(device).peak_allocated_bytes >> 20)
            << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
