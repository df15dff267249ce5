#include <fusel/autograd/detail/leaf.h>
#include <fusel/nn/optim/buckets.h>
#include <fusel/tensor/backend/portable.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <numeric>

namespace fusel::nn {
namespace {

/// Pieces and shares start at multiples of this, so that kernels can load them in vectors.
constexpr Int piece_alignment = 64;

/// A piece's place in a buffer that holds its bucket from `origin` on.
Tensor placed(const Tensor& buffer, const Buckets::Piece& piece, Int origin = 0) {
  return alias(buffer, {piece.count}, {1}, piece.offset - origin);
}

std::pair<const void*, std::uint64_t> stamp_of(const Tensor& grad) {
  if (!grad.defined()) return {};
  return {impl(grad).storage.get(), impl(grad).storage->version};
}

}  // namespace

Tensor Buckets::Piece::of(const Tensor& whole) const { return alias(whole, {count}, {1}, first); }

Buckets::Buckets(dist::Communicator world, std::vector<Tensor> parameters, Int bucket_size)
    : world_(std::move(world)),
      parameters_(std::move(parameters)),
      stream_(world_.device()),
      complete_(parameters_.size()) {
  if (bucket_size < 1) fail("distribute: bucket_size cannot be {}", bucket_size);
  for (const Tensor& p : parameters_) {
    if (p.device() != world_.device())
      fail("distribute: a parameter is on {}, but this rank on {}", p.device(), world_.device());
  }
  lay_out(kernels::round_up(bucket_size, piece_alignment * world_.size()));
  require_same_layout();
  for (Bucket& bucket : buckets_) {
    for (const Piece& piece : bucket.pieces)
      world_.broadcast(piece.of(parameters_[piece.parameter]));
    bucket.grad = empty({bucket.share}, compute_dtype(bucket.dtype), world_.device());
    bucket.grad.record_stream(stream_);
    add_shards(bucket);
  }
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].requires_grad()) continue;
    remove_hooks_.push_back(parameters_[i].register_post_accumulate_grad_hook(
        [this, i](const Tensor&) { completed(i); }));
  }
}

Buckets::~Buckets() {
  for (const auto& remove : remove_hooks_) remove();
}

void Buckets::lay_out(Int bucket_size) {
  // Backward meets the parameters in reverse. Norms and biases are often listed in a group of their
  // own, and a bucket that had those of the first layer would hold up all that follow it.
  std::vector<std::size_t> order(parameters_.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_partition(order, [&](std::size_t i) { return parameters_[i].dim() > 1; });

  Int filled = bucket_size;
  for (const std::size_t i : order) {
    const Tensor& p = parameters_[i];
    for (Int first = 0, count = 0; first < p.numel(); first += count) {
      if (filled == bucket_size || buckets_.back().dtype != p.dtype()) {
        buckets_.push_back({p.dtype()});
        filled = 0;
      }
      count = std::min(p.numel() - first, bucket_size - filled);
      buckets_.back().pieces.push_back({i, first, count, filled});
      filled = kernels::round_up(filled + count, piece_alignment);
      buckets_.back().share =
          kernels::round_up(filled, piece_alignment * world_.size()) / world_.size();
    }
  }
}

void Buckets::add_shards(Bucket& bucket) {
  const Int origin = world_.rank() * bucket.share;
  bucket.first_shard = shards_.size();
  for (const Piece& piece : bucket.pieces) {
    const Int begin = std::max(piece.offset, origin),
              end = std::min(piece.offset + piece.count, origin + bucket.share);
    const Piece own{piece.parameter, piece.first + begin - piece.offset, end - begin, begin};
    if (own.count > 0) shards_.push_back({own, placed(bucket.grad, own, origin)});
  }
  bucket.end_shard = shards_.size();
}

/// Ranks with different layouts would wait for each other, or sum unrelated numbers.
void Buckets::require_same_layout() const {
  std::string layout = std::to_string(buckets_.empty() ? 0 : buckets_[0].share);
  for (const Tensor& p : parameters_) layout += to_string(p.shape()) + to_string(p.dtype());
  const auto own = static_cast<Int>(std::hash<std::string>{}(layout));
  const Tensor all = empty({world_.size()}, DType::i64, world_.device());
  world_.all_gather(all, from_vector(std::vector{own}).to(world_.device()));
  if (std::ranges::count(all.to_vector<Int>(), own) != world_.size())
    fail("distribute: the ranks' parameters differ in number, shape or dtype");
}

void Buckets::completed(std::size_t parameter) {
  if (complete_[parameter]) {
    fail(
        "backward: these gradients are being reduced already; call "
        "set_requires_gradient_sync(false) for each backward pass of a step but its last");
  }
  if (!overlaps) return;
  // Ranks that use different parameters must still leave backward with the same collectives made.
  if (!std::exchange(backward_sends_, true)) {
    after_backward([this] {
      for (std::size_t i = 0; i < parameters_.size(); ++i) {
        if (!complete_[i]) seal(i);
      }
    });
  }
  seal(parameter);
}

void Buckets::seal(std::size_t parameter) {
  complete_[parameter] = stamp_of(parameters_[parameter].grad());
  const auto is_ready = [&](const Piece& piece) {
    return complete_[piece.parameter] || !parameters_[piece.parameter].requires_grad();
  };
  // The order is fixed, as another rank's backward may complete the gradients in another.
  while (started_ < buckets_.size() && std::ranges::all_of(buckets_[started_].pieces, is_ready))
    start(buckets_[started_++]);
}

void Buckets::start(const Bucket& bucket) {
  stream_.wait(current_stream(world_.device()));
  const StreamGuard guard(stream_);
  // 16-bit gradients are summed in f32, or each hop of a ring would round them again.
  const Tensor terms = zeros({bucket.share * world_.size()}, bucket.grad.dtype(), world_.device());
  for (const Piece& piece : bucket.pieces) {
    const Tensor grad = parameters_[piece.parameter].grad();
    if (!grad.defined()) continue;
    grad.record_stream(stream_);
    placed(terms, piece).copy_(piece.of(grad));
  }
  world_.reduce_scatter(bucket.grad, terms);
  bucket.grad.mul_(1.0 / world_.size());
}

void Buckets::finish() {
  while (started_ < buckets_.size()) start(buckets_[started_++]);
  current_stream(world_.device()).wait(stream_);
  started_ = 0;
  backward_sends_ = false;
  std::ranges::fill(complete_, std::nullopt);
}

void Buckets::drop() {
  if (backward_sends_) finish();
}

std::vector<bool> Buckets::reduce() {
  std::vector<std::int32_t> has_grad;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor grad = parameters_[i].grad();
    if (complete_[i] && complete_[i] != stamp_of(grad)) {
      fail(
          "step: a gradient has changed since backward sent it to the other ranks; clip with "
          "clip_and_step(), or call set_requires_gradient_sync(false) to have step() send it");
    }
    has_grad.push_back(grad.defined() ? 1 : 0);
  }
  // The copy may wait for the stream, which is not yet waiting for the last buckets.
  const Tensor ranks_with_grad = from_vector(has_grad).to(world_.device());
  finish();
  world_.all_reduce(ranks_with_grad);
  // Only a rank that lacks a gradient needs the answer, so the others do not wait for the device.
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (has_grad[i] != 0 || !parameters_[i].requires_grad()) continue;
    has_grad = ranks_with_grad.to_vector<std::int32_t>();
    break;
  }
  return {has_grad.begin(), has_grad.end()};
}

Tensor Buckets::sum_over_ranks(const Tensor& own) const {
  const bool has_f64 = std::ranges::count(buckets_, DType::f64, &Bucket::dtype) > 0;
  const Tensor sum = zeros({}, has_f64 ? DType::f64 : DType::f32, world_.device());
  return world_.all_reduce(own.defined() ? sum.copy_(own) : sum);
}

void Buckets::share_parameters() const {
  std::vector<Tensor> own;
  own.reserve(shards_.size());
  for (const Piece& shard : shards_) own.push_back(shard.of(parameters_[shard.parameter]));
  gather(parameters_, own, false);
}

void Buckets::gather(const std::vector<Tensor>& wholes, const std::vector<Tensor>& own,
                     bool wide) const {
  for (const Bucket& bucket : buckets_) {
    const Tensor all = empty({bucket.share * world_.size()},
                             wide ? bucket.grad.dtype() : bucket.dtype, world_.device());
    for (std::size_t s = bucket.first_shard; s < bucket.end_shard; ++s) {
      if (own[s].defined()) placed(all, shards_[s]).copy_(own[s]);
    }
    world_.all_gather(all, alias(all, {bucket.share}, {1}, world_.rank() * bucket.share));
    for (const Piece& piece : bucket.pieces) {
      const Tensor& whole = wholes[piece.parameter];
      if (whole.defined()) piece.of(whole).copy_(placed(all, piece));
    }
  }
}

}  // namespace fusel::nn
