#include <fusel/nn/models/kv_cache.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>

#include <cmath>

namespace fusel::nn {

Tensor KvCache::attend(const Qkv& qkv, std::optional<double> scale, const AttentionMask& mask) {
  const auto& [q, k, v] = qkv;
  const std::int64_t slot = filled_, capacity = starts_.size(1);
  for (const auto& [stored, fresh] : {std::pair{&keys_, k}, {&values_, v}}) {
    if (slot == 0)
      *stored = zeros({k.size(0), k.size(2), capacity, k.size(3)}, k.dtype(), k.device());
    narrow(*stored, 2, slot, fresh.size(1)).copy_(transpose(fresh, 1, 2));
  }
  filled_ += k.size(1);
  if (slot == 0) return causal_attention(q, k, v, scale, mask);
  return decode_attention(q, keys_, values_, starts_, slot,
                          scale.value_or(1 / std::sqrt(q.size(3))), mask.window.value_or(capacity));
}

}  // namespace fusel::nn
