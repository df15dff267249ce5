#include <fusel/ops/kernels/embedding.h>
#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/detail/impl.h>

#include <cub/device/device_radix_sort.cuh>

namespace fusel::kernels {

void sort_on_gpu(Stream stream, const SortIds& args) {
  const runtime::DeviceScope scope(stream.device());
  std::size_t bytes = 0;
  // Each byte of the key costs a pass, and no table has 2^32 rows.
  const auto sort = [&](void* scratch) {
    runtime::check(cub::DeviceRadixSort::SortPairs(scratch, bytes, args.ids, args.sorted_ids,
                                                   args.places, args.sorted_places, args.count, 0,
                                                   32, runtime::handle(stream)),
                   "embedding");
  };
  sort(nullptr);
  sort(Storage(bytes, stream.device()).data);
}

}  // namespace fusel::kernels
