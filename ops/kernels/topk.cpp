#include <fusel/ops/kernels/topk.h>
#include <fusel/tensor/backend/launch.h>

#include <vector>

namespace fusel::kernels {

void top_indices(Device device, Grid grid, const TopIndices& args) {
  if constexpr (runtime::built_with_cuda) {
    if (device.is_cuda()) return top_indices_on_gpu(current_stream(device), grid, args);
  }
  const Index k = args.out.length;
  with_compute_type<TopIndices>(grid.compute, [&]<class T>(T) {
    parallel_for(grid.rows, grid.rows * grid.cols, [&](Index lane) {
      // Only what beats the k-th best so far is kept, and the list is cut back when it doubles.
      using Key = decltype(args.key(T{}, 0));
      std::vector<Key> best;
      Key bar = 0;
      const auto cut = [&] {
        std::ranges::nth_element(best, best.begin() + (k - 1), std::greater{});
        best.resize(k);
        bar = best.back();
      };
      Row<T, cpu_width, OneThread>{lane, grid.cols, {}}.each_tile([&](const auto& tile) {
        const auto x = tile.load(args.in[lane]);
        for (int i = 0; i < tile.count; ++i) {
          if (const Key key = args.key(x[i], tile.first + i); key >= bar) best.push_back(key);
        }
        if (std::ssize(best) >= 2 * k) cut();
      });
      cut();
      std::ranges::sort(best, std::greater{});
      for (Index i = 0; i < k; ++i) args.out[lane].set(i, TopIndices::column_of(best[i]));
    });
  });
}

}  // namespace fusel::kernels
