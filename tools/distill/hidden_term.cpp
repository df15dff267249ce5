#include "hidden_term.h"

#include <cmath>
#include <numeric>

namespace distill {

HiddenTerm::HiddenTerm(const nn::Decoder& student, const nn::Decoder& teacher, const Settings& s)
    : student_layers(student.num_layers()), teacher_layers(s.teacher_layers) {
  std::iota(student_layers.begin(), student_layers.end(), 0);
  if (teacher_layers.size() != student_layers.size()) {
    fail("--teacher-layers has {} entries, but the student has {} layers", teacher_layers.size(),
         student_layers.size());
  }
  if (student.hidden_size() == teacher.hidden_size()) return;
  const Tensor weight = randn({teacher.hidden_size(), student.hidden_size()}, DType::f32, s.device);
  projection_ = register_parameter("hidden_projection",
                                   (weight / std::sqrt(student.hidden_size())).to(s.dtype));
}

Tensor HiddenTerm::operator()(const std::vector<Tensor>& own, const std::vector<Tensor>& theirs,
                              const Tensor& labels) const {
  const auto of_layer = [projection = projection_,
                         counts = labels >= 0](const std::vector<Tensor>& in) {
    const Tensor projected = projection.defined() ? linear(in[0], projection) : in[0];
    return sum(where(counts, 1 - cosine_similarity(projected, in[1], -1), 0));
  };
  // The checkpoints spare several f32 copies of each layer's states.
  std::vector<Tensor> sums;
  sums.reserve(own.size());
  for (std::size_t i = 0; i < own.size(); ++i)
    sums.push_back(checkpoint(of_layer, {own[i], theirs[i]}));
  return mean(stack(sums));
}

}  // namespace distill
