#include <fusel/ops/attention.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/attention.h>

#include <mutex>

namespace fusel {
namespace {

void require_heads(const char* op, const Tensor& x, const char* name) {
  require_floating(op, x, name);
  if (x.dim() != 4)
    fail("{}: {} must be [batch, time, heads, head_dim], not {}", op, name, x.shape());
}

/// `x` has the shape of the queries, except perhaps in its heads.
AttentionProblem make_problem(const char* op, const Tensor& x, Int heads, Int kv_heads,
                              std::optional<double> scale, const AttentionMask& o) {
  if (kv_heads < 1 || heads < 0 || heads % kv_heads != 0)
    fail("{}: {} key heads cannot serve {} query heads", op, kv_heads, heads);
  if (o.window.value_or(1) < 1)
    fail("{}: window must be at least 1, but is {}", op, o.window.value_or(1));
  require_documents(op, o.documents, x.size(0), x.size(1));
  return {.device = x.device(),
          .dtype = x.dtype(),
          .batch = x.size(0),
          .time = x.size(1),
          .heads = heads,
          .kv_heads = kv_heads,
          .head_dim = x.size(3),
          .scale = scale.value_or(1 / std::sqrt(x.size(3))),
          .window = std::min(o.window.value_or(x.size(1)), x.size(1)),
          .documents = o.documents};
}

/// `inputs` are q, k and v, or one tensor that packs them.
Qkv split(const Tensors& inputs, const AttentionProblem& p) {
  return inputs.size() == 3 ? Qkv{inputs[0], inputs[1], inputs[2]}
                            : split_heads(inputs[0], p.kv_heads);
}

/// It is undefined if cuDNN does not serve the call.
Tensor flash_attention(const Tensors& inputs, const AttentionProblem& p) {
  if (p.device.is_cpu() || size_of(p.dtype) != 2 || p.head_dim % 8 != 0 || p.head_dim == 0 ||
      p.time < 2 || p.batch * p.heads == 0 || portable_kernels())
    return {};
  Tensors saved;
  // On Hopper, cuDNN silently misreads a pointer that is not aligned to 16 bytes.
  for (const Tensor& x : inputs) saved.push_back(aligned(x));
  const Qkv qkv = split(saved, p);
  std::shared_ptr<const FlashAttention> plan;
  if constexpr (FUSEL_CUDNN) {
    plan = FlashAttention::plan(p, qkv, std::ranges::any_of(inputs, needs_grad));
  } else {
    warn_of_missing_cudnn("this fusel was built without cuDNN's headers");
  }
  if (!plan) return {};

  const Tensor out = empty(qkv.q.shape(), p.dtype, p.device);
  saved.insert(saved.end(), {out, plan->forward(qkv, out)});
  return record("flash_attention", out, {.inputs = inputs, .saved = saved},
                [plan, p, count = inputs.size()](const Backward& pass) {
                  Tensors own, grads;
                  for (std::size_t i = 0; i < count; ++i)
                    grads.push_back(empty_like(own.emplace_back(pass.saved(i))));
                  plan->backward(split(own, p), pass.saved(count), pass.saved(count + 1),
                                 aligned(pass.grad()), split(grads, p));
                  return grads;
                });
}

Tensor attend(const Tensors& inputs, const AttentionProblem& p) {
  if (Tensor out = flash_attention(inputs, p); out.defined()) return out;
  const auto [q, k, v] = split(inputs, p);
  return tiled_attention(q, k, v, p);
}

Tensor rotate(const Tensor& input, const Tensor& cos, const Tensor& sin, Int heads, int direction) {
  const Int pairs = cos.size(-1);
  const Tensor x = packed(input), y = 2 * pairs < x.size(3) ? copy_of(x) : empty_like(x);
  launch(x.device(), {extent(x, 0, 3), pairs, compute_dtype(x.dtype())},
         kernels::Rotate{.in = span(x),
                         .out = span(y),
                         .cos = span(cos),
                         .sin = span(sin),
                         .heads = x.size(2),
                         .turned_heads = heads,
                         .head_dim = x.size(3),
                         .table_rows = extent(cos, 0, cos.dim() - 1),
                         .pairs = pairs,
                         .direction = direction});
  return record("rotary", y, {.inputs = {input}, .saved = {cos, sin}},
                [heads](const Backward& pass) {
                  return Grads{rotate(pass.grad(), pass.saved(0), pass.saved(1), heads, -1)};
                });
}

}  // namespace

Qkv split_heads(const Tensor& qkv, Int kv_heads) {
  const Int heads = qkv.size(2) - 2 * kv_heads;
  return {narrow(qkv, 2, 0, heads), narrow(qkv, 2, heads, kv_heads),
          narrow(qkv, 2, heads + kv_heads, kv_heads)};
}

void require_documents(const char* op, const std::vector<Int>& lengths, Int batch, Int time) {
  Int total = 0;
  for (const Int length : lengths) {
    const Int room = total < batch * time ? time - total % time : 0;
    if (length < 1 || length > room)
      fail("{}: a document has {} tokens, where its row has room for {}", op, length, room);
    total += length;
  }
  if (!lengths.empty() && total != batch * time)
    fail("{}: the documents have {} tokens, but the batch has {}", op, total, batch * time);
}

void warn_of_missing_cudnn(const std::string& cause) {
  static std::once_flag once;
  std::call_once(once, [&] {
    fmt::print(
        stderr,
        "fusel: attention will be several times as slow, as {}; see \"cuDNN\" in docs/install.md\n",
        cause);
  });
}

Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale, const AttentionMask& mask) {
  const char* op = "causal_attention";
  require_heads(op, q, "q");
  require_heads(op, k, "k");
  require_alike(op, q, "q", k, "k");
  require_alike(op, q, "q", v, "v");
  require_shape(op, k, "k", q.shape().with(2, k.size(2)));
  require_shape(op, v, "v", k.shape());
  return attend({q, k, v}, make_problem(op, q, q.size(2), k.size(2), scale, mask));
}

Tensor packed_attention(const Tensor& qkv, Int num_kv_heads, std::optional<double> scale,
                        const AttentionMask& mask) {
  const char* op = "packed_attention";
  require_heads(op, qkv, "qkv");
  return attend({qkv},
                make_problem(op, qkv, qkv.size(2) - 2 * num_kv_heads, num_kv_heads, scale, mask));
}

Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin, std::optional<Int> heads) {
  require_heads("rotary", x, "input");
  if (x.size(3) % 2 != 0) fail("rotary: the width must be even, but is {}", x.size(3));
  const Int turned = heads.value_or(x.size(2));
  if (turned < 0 || turned > x.size(2))
    fail("rotary: cannot turn {} of {} heads", turned, x.size(2));
  for (const auto& [table, name] : {std::pair{cos, "cos"}, {sin, "sin"}}) {
    require_floating("rotary", table, name);
    require_same_device("rotary", x, "input", table, name);
    const Int pairs = cos.dim() > 1 ? std::min(cos.size(-1), x.size(3) / 2) : x.size(3) / 2;
    require_shape("rotary", table, name,
                  cos.dim() == 3 ? Shape{x.size(0), x.size(1), pairs} : Shape{x.size(1), pairs});
  }
  return rotate(x, packed(cos), packed(sin), turned, 1);
}

}  // namespace fusel
