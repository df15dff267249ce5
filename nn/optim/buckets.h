#pragma once
// The traffic of data parallelism with a sharded optimizer (ZeRO 1; Rajbhandari et al., 2020).
//
// The parameters are laid end to end, in the order in which backward should complete them, and cut
// into buckets of one size. A parameter may span several. Each rank owns an equal share of every
// bucket, so a step takes one reduce-scatter and one all-gather a bucket:
//
//   parameters   |   lm_head     | down | up | gate |o|v|k|q|   ...   | embedding |norms|
//   buckets      |    0    |    1    |    2    |    3    |      ...
//   owners       | r0 | r1 | r0 | r1 | r0 | r1 | r0 | r1 |

#include <fusel/dist/communicator.h>
#include <fusel/tensor/detail/fail.h>

#include <optional>

namespace fusel::nn {

class Buckets {
 public:
  /// Elements [first, first + count) of a parameter, which are at `offset` in their bucket.
  struct Piece {
    std::size_t parameter;
    Int first, count, offset;

    /// The same elements of any contiguous tensor that has the parameter's shape.
    Tensor of(const Tensor& whole) const;
  };

  /// A piece that this rank owns.
  struct Shard : Piece {
    Tensor grad;  // After reduce(), this is the mean of the ranks'.
  };

  /// Gives all ranks the parameters of rank 0, and reduces their gradients from then on.
  Buckets(dist::Communicator world, std::vector<Tensor> parameters, Int bucket_size);
  ~Buckets();
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  const dist::Communicator& world() const { return world_; }
  const std::vector<Shard>& shards() const { return shards_; }

  /// Whether backward starts on a bucket as soon as its gradients are complete.
  bool overlaps = true;

  /// Reduces the buckets that backward has not, and makes the current stream wait for all. Says of
  /// each parameter whether any rank has a gradient for it.
  std::vector<bool> reduce();
  /// Forgets the gradients of a step that is not taken.
  void drop();

  /// Sums a scalar, in the widest compute dtype of the parameters. An undefined one counts as 0.
  Tensor sum_over_ranks(const Tensor& own) const;

  /// Gives every rank the values that the owners have given their shards.
  void share_parameters() const;
  /// Fills wholes[i] from all ranks' shards of parameter i. `own` has this rank's. An undefined
  /// tensor is left out of either. They have the parameter's dtype, or its compute dtype if `wide`.
  void gather(const std::vector<Tensor>& wholes, const std::vector<Tensor>& own, bool wide) const;

 private:
  struct Bucket {
    DType dtype;
    std::vector<Piece> pieces{};
    Int share = 0;  // Each rank owns this many elements, padding included.
    std::size_t first_shard = 0, end_shard = 0;
    Tensor grad{};  // This rank's share of the mean.
  };
  /// A gradient's storage and its count of writes.
  using Stamp = std::pair<const void*, std::uint64_t>;

  void lay_out(Int bucket_size);
  void add_shards(Bucket& bucket);
  void require_same_layout() const;
  void completed(std::size_t parameter);
  /// Takes a gradient as it is now, and starts the buckets that this completes.
  void seal(std::size_t parameter);
  void start(const Bucket& bucket);
  void finish();

  dist::Communicator world_;
  std::vector<Tensor> parameters_;
  std::vector<Bucket> buckets_;
  std::vector<Shard> shards_;
  std::vector<std::function<void()>> remove_hooks_;
  Stream stream_;

  // These belong to the step in progress.
  std::vector<std::optional<Stamp>> complete_;
  std::size_t started_ = 0;
  bool backward_sends_ = false;
};

}  // namespace fusel::nn
