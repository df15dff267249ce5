#pragma once

#include <nanobind/nanobind.h>

namespace fusel::python {

/// Adds data::CacheWriter and data::TeacherCache, which fusel.hf wraps.
void bind_cache(nanobind::module_& module);

}  // namespace fusel::python
