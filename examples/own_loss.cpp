// Distils a Hugging Face model into half of its layers, with a loss term of its own. Every fourth
// step is on-policy. Given again after a kill, it goes on from its last checkpoint.

#include <fusel/fusel.h>

#include <iostream>

using namespace fusel;

int main(int argc, char** argv) try {
  if (argc != 4) throw Error("usage: fusel-own-loss TEACHER DOCUMENTS OUT");
  const Device device = dist::Job::from_environment().device();
  const DType dtype = device.is_cuda() ? DType::bf16 : DType::f32;
  set_deterministic(true);

  const auto teacher = nn::Decoder::load(argv[1], dtype, device);
  for (const Tensor& p : teacher->parameters()) p.requires_grad_(false);
  training::Inputs inputs(
      {.teacher = argv[1],
       .tokens = argv[2],
       .student{.source = argv[1], .shape{.layers = teacher->num_layers() / 2}}});
  const auto student = inputs.make_student(dtype, device);
  training::DataLoader loader(inputs.source, {.device = device, .on_policy = 0.25});

  const auto loss = [&](const data::Batch& batch, double divisor) -> training::Terms {
    const Head target = teacher->head(batch.tokens, batch.documents);
    const Head head = student->head(batch.tokens, batch.documents);
    const Tensor kl = distill(head, target, {.labels = batch.labels, .divisor = divisor}).value;
    const Tensor angles = 1 - cosine_similarity(head.hidden, target.hidden, -1).to(DType::f32);
    const Tensor cosine = sum(where(batch.labels >= 0, angles, 0)) / divisor;
    return {kl + 0.5 * cosine, {{"kl", kl}, {"cosine", cosine}}};
  };

  const auto optimizer =
      training::make_adamw({student.get()}, {.beta2 = 0.95, .weight_decay = 0.1});
  const nn::WarmupCosine schedule{inputs.learning_rate(loader), loader.steps() / 20,
                                  loader.steps()};
  training::Trainer trainer(*student, *optimizer, loss, {.schedule = schedule});
  const training::Outcome outcome = training::fit(
      trainer, loader, {.out = argv[3], .resume = true, .save_every = 20, .hashes = inputs.hashes});
  return outcome.finished ? 0 : 130;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
