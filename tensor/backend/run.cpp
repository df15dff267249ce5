#include <fusel/tensor/backend/run.h>

#include <algorithm>

namespace fusel::kernels {

template <class T>
void load_run(T* values, Span from, int count) {
  with_elements(from.data, from.dtype, [=](const auto* p) {
    if (from.stride == 0) {
      std::fill_n(values, count, convert<T>(*p));
    } else if (from.stride == 1) {
      for (int k = 0; k < count; ++k) values[k] = convert<T>(p[k]);
    } else {
      for (int k = 0; k < count; ++k) values[k] = convert<T>(p[k * from.stride]);
    }
  });
}

template <class T>
void store_run(Span to, const T* values, int count) {
  with_elements(to.data, to.dtype, [=]<class E>(E* p) {
    if (to.stride == 1) {
      for (int k = 0; k < count; ++k) p[k] = convert<E>(values[k]);
    } else {
      for (int k = 0; k < count; ++k) p[k * to.stride] = convert<E>(values[k]);
    }
  });
}

template void load_run(float*, Span, int);
template void load_run(double*, Span, int);
template void load_run(Index*, Span, int);
template void store_run(Span, const float*, int);
template void store_run(Span, const double*, int);
template void store_run(Span, const Index*, int);

}  // namespace fusel::kernels
