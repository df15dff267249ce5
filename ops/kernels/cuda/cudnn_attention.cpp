// Flash attention through cuDNN's graph API. The library is loaded at run time, and this file is
// built only if its headers are found.
//
// cuDNN compiles a kernel for each shape, which takes up to a second. So only a batch of whole rows
// whose length is a multiple of 128 gets a graph of its own shape. Any other takes a ragged graph,
// whose sizes are rounded up to powers of two, and whose true lengths and offsets are data.
//
// A ragged backward can be wrong without a word, as that of cuDNN 9.14 is on Hopper for heads wider
// than 128. So each is tried once on a few short documents before it is trusted.

#include <fusel/ops/detail/attention.h>
#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
// A user's program may have its own copy of the frontend, of another version.
#define cudnn_frontend fusel_cudnn_frontend
#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <numeric>

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace fusel {
namespace {

namespace fe = cudnn_frontend;
using Graph = std::shared_ptr<fe::graph::Graph>;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;
using Pointers = std::unordered_map<Int, void*>;

/// The tensors of a graph. The last four are the offsets of the sequences in each kind of tensor.
enum Id : std::uint8_t {
  q = 1,
  k,
  v,
  out,
  statistics,
  upstream,
  dq,
  dk,
  dv,
  lengths,
  kv_lengths,
  q_offsets,
  kv_offsets,
  out_offsets,
  statistics_offsets,
};

/// All that a graph depends on.
struct Key {
  int device;
  DType dtype;
  Int sequences, time, tokens, heads, kv_heads, head_dim;
  Int q_stride, kv_stride;  // These are the elements from one token to the next.
  Int window;               // It is 0 for none.
  float scale;
  bool ragged, differentiable, deterministic;
  bool padded_statistics = !ragged;  // Whether they have `time` entries for every sequence.

  auto operator<=>(const Key&) const = default;
};

struct Graphs {
  Graph forward, backward;
  std::once_flag tried;
  bool wrong = false;
};

// These are never destroyed, as at exit CUDA may be gone first.
std::mutex& mutex = *new std::mutex;
std::map<int, cudnnHandle_t>& handles = *new std::map<int, cudnnHandle_t>;
std::map<Key, Graphs>& cache = *new std::map<Key, Graphs>;

bool load_cudnn() {
  fe::cudnn_dlhandle = open_cudnn();
  if (fe::cudnn_dlhandle != nullptr) return true;
  warn_of_missing_cudnn("libcudnn.so.9 is not on the loader's path");
  return false;
}

cudnnHandle_t handle_for(Device device) {
  cudnnHandle_t& handle = handles[device.index()];
  if ((handle == nullptr && fe::detail::create_handle(&handle) != CUDNN_STATUS_SUCCESS) ||
      fe::detail::set_stream(handle, runtime::handle(current_stream(device))) !=
          CUDNN_STATUS_SUCCESS)
    fail("attention: cuDNN does not start: {}", fe::detail::get_last_error_string_());
  return handle;
}

class Builder {
 public:
  explicit Builder(const Key& key) : key_(key) {
    graph_
        ->set_io_data_type(key.dtype == DType::bf16 ? fe::DataType_t::BFLOAT16
                                                    : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  Graph forward(cudnnHandle_t handle) {
    auto [result, sums] =
        graph_->sdpa(input(q), input(k), input(v),
                     masked(fe::graph::SDPA_attributes().set_generate_stats(key_.differentiable)));
    describe(result, out)->set_output(true);
    if (key_.differentiable) describe(sums, statistics)->set_output(true);
    return build(handle);
  }

  Graph backward(cudnnHandle_t handle) {
    auto attributes = masked(
        fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(key_.deterministic));
    if (key_.ragged)
      attributes.set_max_total_seq_len_q(key_.tokens).set_max_total_seq_len_kv(key_.tokens);
    const auto grads = graph_->sdpa_backward(input(q), input(k), input(v), input(out),
                                             input(upstream), input(statistics), attributes);
    for (int i = 0; const Id id : {dq, dk, dv}) describe(grads.at(i++), id)->set_output(true);
    return build(handle);
  }

 private:
  template <class Attributes>
  Attributes masked(Attributes attributes) {
    attributes.set_attn_scale(key_.scale).set_causal_mask(true);
    if (key_.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(key_.window));
    if (!key_.ragged) return attributes;
    return attributes.set_padding_mask(true)
        .set_seq_len_q(list(lengths))
        .set_seq_len_kv(list(kv_lengths));
  }

  Node list(Id id) {
    const bool offsets = id >= q_offsets;
    Node& node = lists_[id];
    if (node) return node;
    return node = graph_->tensor(
               fe::graph::Tensor_attributes()
                   .set_uid(id)
                   .set_dim({key_.sequences + (offsets ? 1 : 0), 1, 1, 1})
                   .set_stride({1, 1, 1, 1})
                   .set_data_type(offsets ? fe::DataType_t::INT64 : fe::DataType_t::INT32));
  }

  Node input(Id id) { return describe(graph_->tensor(fe::graph::Tensor_attributes()), id); }

  /// cuDNN's order is [sequences, heads, time, head_dim], whatever the strides.
  Node describe(Node node, Id id) {
    const bool is_kv = id == k || id == v || id == dk || id == dv, is_q = id == q || id == dq;
    const Int size = id == statistics ? 1 : key_.head_dim;
    const Int token = is_kv ? key_.kv_stride : is_q ? key_.q_stride : key_.heads * size;
    node->set_uid(id)
        .set_dim({key_.sequences, is_kv ? key_.kv_heads : key_.heads, key_.time, size})
        .set_stride({key_.time * token, size, token, 1});
    // Backward reads statistics rightly only if they are token-major when ragged, and else
    // head-major.
    if (id == statistics) node->set_data_type(fe::DataType_t::FLOAT);
    const bool padded = id == statistics && key_.padded_statistics;
    if (padded) node->set_stride({key_.time * token, key_.time, 1, 1});
    if (key_.ragged && !padded)
      node->set_ragged_offset(list(is_kv              ? kv_offsets
                                   : is_q             ? q_offsets
                                   : id == statistics ? statistics_offsets
                                                      : out_offsets));
    return node;
  }

  Graph build(cudnnHandle_t handle) {
    return graph_->build(handle, {fe::HeurMode_t::A}).is_good() ? graph_ : nullptr;
  }

  const Key& key_;
  Graph graph_ = std::make_shared<fe::graph::Graph>();
  std::map<Id, Node> lists_;
};

/// Both are null if cuDNN has no kernel for either.
Graphs& graphs_for(const Key& key) {
  const std::scoped_lock lock(mutex);
  if (const auto found = cache.find(key); found != cache.end()) return found->second;
  const runtime::DeviceScope scope(Device::cuda(key.device));
  cudnnHandle_t handle = handle_for(Device::cuda(key.device));
  const Graph backward = key.differentiable ? Builder(key).backward(handle) : nullptr;
  const Graph forward = backward || !key.differentiable ? Builder(key).forward(handle) : nullptr;
  Graphs& graphs = cache[key];
  graphs.forward = forward;
  graphs.backward = forward ? backward : nullptr;
  return graphs;
}

class Plan : public FlashAttention {
 public:
  Plan(const Key& key, const Graphs& graphs, const std::vector<Int>& documents)
      : key_(key), graphs_(graphs) {
    if (!key.ragged) return;
    // The sequences that pad the count are empty.
    std::vector<std::int32_t> own(documents.begin(), documents.end());
    own.resize(key.sequences);
    std::vector<Int> offsets;
    for (const Int stride : {key.q_stride, key.kv_stride, key.heads * key.head_dim, key.heads}) {
      offsets.push_back(0);
      for (const Int length : own) offsets.push_back(offsets.back() + length * stride);
      offsets.resize((offsets.size() + 1) / 2 * 2);  // Each list is aligned to 16 bytes.
    }
    lengths_ = from_vector(own).to(Device::cuda(key.device));
    offsets_ = from_vector(offsets, {4, std::ssize(offsets) / 4}).to(lengths_.device());
  }

  Tensor forward(const Qkv& inputs, const Tensor& result) const override {
    Pointers pointers{{out, result.data_ptr()}};
    Tensor sums;
    if (key_.differentiable) {
      const Int entries = key_.padded_statistics ? key_.sequences * key_.time : key_.tokens;
      sums = empty({entries, key_.heads}, DType::f32, result.device());
      pointers[statistics] = sums.data_ptr();
    }
    execute(graphs_.forward, inputs, pointers);
    return sums;
  }

  void backward(const Qkv& inputs, const Tensor& result, const Tensor& sums, const Tensor& g,
                const Qkv& grads) const override {
    execute(graphs_.backward, inputs,
            {{out, result.data_ptr()},
             {statistics, sums.data_ptr()},
             {upstream, g.data_ptr()},
             {dq, grads.q.data_ptr()},
             {dk, grads.k.data_ptr()},
             {dv, grads.v.data_ptr()}});
  }

 private:
  void execute(const Graph& graph, const Qkv& inputs, Pointers pointers) const {
    const Device device = inputs.q.device();
    pointers.insert({{q, inputs.q.data_ptr()}, {k, inputs.k.data_ptr()}, {v, inputs.v.data_ptr()}});
    if (key_.ragged) {
      pointers[lengths] = pointers[kv_lengths] = lengths_.data_ptr();
      for (Int i = 0; i < 4; ++i)
        pointers[q_offsets + i] = static_cast<Int*>(offsets_.data_ptr()) + i * offsets_.stride(0);
    }
    const Storage workspace(graph->get_workspace_size(), device);
    const std::scoped_lock lock(mutex);
    const runtime::DeviceScope scope(device);
    if (auto status = graph->execute(handle_for(device), pointers, workspace.data); status.is_bad())
      fail("attention: cuDNN error: {}", status.get_message());
  }

  Key key_;
  const Graphs& graphs_;
  Tensor lengths_, offsets_;
};

/// The first of least, least · factor, least · factor² and so on that reaches `size`.
Int step_up(Int size, Int least, Int factor = 2) {
  while (least < size) least *= factor;
  return least;
}

/// The key of a ragged graph for these documents, which fill `exact`'s rows.
Key ragged_key(Key exact, const std::vector<Int>& documents, bool padded_statistics) {
  Key key = exact;
  key.ragged = true;
  key.padded_statistics = padded_statistics;
  key.sequences = step_up(std::ssize(documents), 1);
  key.time = step_up(exact.time, 128);
  key.tokens = key.differentiable ? exact.sequences * key.time : 0;  // Forward needs no such bound.
  if (!key.differentiable) {  // Prefill meets every size, and an empty sequence costs little.
    key.sequences = step_up(std::ssize(documents), 16, 8);
    key.time = step_up(std::ranges::max(documents), 512, 4);
  }
  // These two take memory by sequences × time, which is worth a few more graphs.
  if (padded_statistics || key.deterministic) key.time = step_up(std::ranges::max(documents), 128);
  if (key.window >= key.time) key.window = 0;
  return key;
}

bool is_wrong(const Key& key, Graphs& graphs, AttentionProblem trial) {
  if (!key.ragged || !key.differentiable) return false;
  std::call_once(graphs.tried, [&] {
    // Odd lengths end within cuDNN's tiles, where the next document begins.
    trial.documents.clear();
    for (const Int percent : {48, 1, 17, 31}) {
      if (std::ssize(trial.documents) < key.sequences)
        trial.documents.push_back(
            std::min(key.time - 1, std::min<Int>(key.tokens, 512) * percent / 100) | 1);
    }
    trial.batch = 1;
    trial.time = std::reduce(trial.documents.begin(), trial.documents.end());
    trial.window = key.window > 0 ? std::min(key.window, trial.time) : trial.time;
    graphs.wrong = !has_right_gradients(Plan(key, graphs, trial.documents), trial, key.q_stride,
                                        key.kv_stride);
  });
  return graphs.wrong;
}

}  // namespace

void* open_cudnn() {
  // Two versions cannot share a process, so one that is loaded already comes first.
  void* library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
  for (const char* path : {FUSEL_CUDNN_PATHS}) {
    if (library == nullptr) library = dlopen(path, RTLD_NOW);
  }
  return library;
}

std::shared_ptr<const FlashAttention> FlashAttention::plan(const AttentionProblem& p,
                                                           const Qkv& inputs, bool differentiable) {
  static const bool loaded = load_cudnn();
  if (!loaded) return nullptr;
  const Key exact{.device = p.device.index(),
                  .dtype = p.dtype,
                  .sequences = p.batch,
                  .time = p.time,
                  .tokens = p.batch * p.time,
                  .heads = p.heads,
                  .kv_heads = p.kv_heads,
                  .head_dim = p.head_dim,
                  .q_stride = inputs.q.stride(1),
                  .kv_stride = inputs.k.stride(1),
                  .window = p.window < p.time ? p.window : 0,
                  .scale = static_cast<float>(p.scale),
                  .ragged = false,
                  .differentiable = differentiable,
                  .deterministic = differentiable && deterministic()};
  const std::vector<Int> documents =
      p.documents.empty() ? std::vector<Int>(p.batch, p.time) : p.documents;
  const bool whole_rows = std::ssize(documents) == p.batch;
  std::vector<Key> keys;
  if (!whole_rows || p.time % 128 != 0) keys.push_back(ragged_key(exact, documents, false));
  // Some GPUs have no backward with ragged statistics. Whole rows can do without a ragged graph.
  keys.push_back(whole_rows ? exact : ragged_key(exact, documents, true));
  std::string cause = "cuDNN has no kernel for this call on this GPU";
  for (const Key& key : keys) {
    Graphs& graphs = graphs_for(key);
    if (!graphs.forward) continue;
    if (!is_wrong(key, graphs, p)) return std::make_shared<Plan>(key, graphs, documents);
    cause = fmt::format("cuDNN {} gives wrong gradients for uneven lengths with heads of {}",
                        fe::detail::get_backend_version_string(), p.head_dim);
  }
  warn_of_missing_cudnn(cause);
  return nullptr;
}

}  // namespace fusel
