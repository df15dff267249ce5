// The row kernel on the CPU. One thread takes a row and converts it once to the compute type, in a
// buffer that stays in the cache for all the passes.

#include <fusel/losses/kernels/math/log_probs_row.h>
#include <fusel/losses/kernels/math/row_program.h>
#include <fusel/tensor/backend/launch.h>

#include <utility>
#include <vector>

namespace fusel::kernels {
namespace {

template <class T>
class CpuTeam {
 public:
  CpuTeam(const RowLoss& args, RowId id)
      : args_(args),
        id_(id),
        row_{id.batch, args.vocab, {}},
        gradient_(args.gradient ? args.gradient[id] : Span{}) {
    thread_local std::vector<T> student, teacher;
    t_ = z_ = fetch(args.student, id, student);
    if (args.has_full_teacher()) t_ = fetch(args.teacher, id, teacher);
  }

  static OneThread group() { return {}; }
  static bool reports() { return true; }
  static void await() {}

  template <class F>
  static auto prepare(F f) {
    return f();
  }

  static int column(Tile<T, cpu_width> tile, int k) { return static_cast<int>(tile.first) + k; }

  template <class V, class Combine, class F>
  static auto all_reduce(V own, V /*identity*/, Combine /*combine*/, F f,
                         bool /*for_report*/ = false) {
    return f(group(), own);
  }

  template <class V, class F>
  [[gnu::flatten, gnu::noinline]] V fold(V total, F f) const {
    row_.each_tile([&](auto tile) { total = f(total, tile, z_ + tile.first, t_ + tile.first); });
    return total;
  }

  template <class F>
  Pair<T> keep_slopes(F f) const {
    return fold(Pair<T>{}, [=](Pair<T> total, auto tile, const T* z, T* t) {
      const T value = tile.fold(T{0}, Add{}, [=](int k) {
        const Term<T> term = f(z[k], t[k]);
        t[k] = term.slope;
        return term.value;
      });
      return total + Pair<T>{value, tile.fold(T{0}, Add{}, [=](int k) { return t[k]; })};
    });
  }

  /// The row is in the cache, so a pass of its own for the slopes costs nothing.
  template <class Terms, class F>
  [[gnu::flatten, gnu::noinline]] T write(Terms term, bool kept, F f,
                                          GradCorrections<T> corrections) const {
    const T total = kept ? 0 : keep_slopes(term).first;
    row_.each_tile([&](const auto& tile) {
      const T *z = z_ + tile.first, *t = t_ + tile.first;
      std::array<T, cpu_width> gradient;
      tile.each([&](int k) { gradient[k] = f(z[k], t[k]); });
      if (corrections.any())
        tile.each([&](int k) { gradient[k] = corrections(gradient[k], z[k]); });
      tile.store(gradient_, gradient);
    });
    return total;
  }

  void take(Slots<T> slots) {
    slots.load(group(), args_, id_);
    slots.read_logits(group(),
                      [&](int i) { return std::exchange(z_[slots.id[i]], -infinity<T>()); });
    slots.summarize(group(), args_, id_);
  }

  static bool owns(int /*column*/) { return true; }
  void patch(int column, T value) const { gradient_.set(column, value); }

 private:
  [[gnu::flatten]] T* fetch(const Source& source, RowId id, std::vector<T>& buffer) const {
    buffer.resize(row_.cols);
    row_.each_tile([&](const auto& tile) {
      std::copy_n(source.load(tile, source.rows[id]).begin(), tile.count, &buffer[tile.first]);
    });
    return buffer.data();
  }

  const RowLoss& args_;
  RowId id_;
  Row<T, cpu_width, OneThread> row_;
  Span gradient_;
  T *z_, *t_;
};

template <class T>
void run_row(const RowLoss& args, RowId id) {
  if (args.weight<T>(id) == 0)
    return skip_row<T, cpu_width>(OneThread{}, args, id, true, 0, args.vocab);
  CpuTeam<T> team(args, id);
  if (args.has_full_teacher()) return full_row<T>(team, args, id);
  thread_local std::vector<std::byte> memory;
  memory.resize(Slots<T>::bytes(args.top_k.k));
  const Slots<T> slots(memory.data(), args.top_k.k);
  if (args.target == Target::ids) return log_probs_row(team, args, id, slots);
  sparse_row(team, args, id, slots);
}

}  // namespace

void row_loss(Device device, const RowLoss& args) {
  if (args.chunk.count == 0) return;
  if constexpr (runtime::built_with_cuda) {
    if (device.is_cuda()) return row_loss_on_gpu(current_stream(device), args);
  }
  with_compute_type<RowLoss>(args.compute, [&]<class T>(T) {
    parallel_for(args.chunk.count, args.chunk.count * args.vocab,
                 [&](Index i) { run_row<T>(args, args.chunk[i]); });
  });
  throw_if_faulted(device);
}

}  // namespace fusel::kernels
