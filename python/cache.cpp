#include <fusel/data/cache.h>

#include "tensors.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

namespace fusel::python {

void bind_cache(nb::module_& module) {
  using data::CacheInfo, data::CacheWriter, data::TeacherCache, std::filesystem::path;

  nb::class_<CacheInfo>(module, "CacheInfo")
      .def(nb::init<std::int64_t, double, std::string, bool>())
      .def_ro("vocab_size", &CacheInfo::vocab_size)
      .def_ro("temperature", &CacheInfo::temperature)
      .def_ro("source", &CacheInfo::source)
      .def_ro("documents", &CacheInfo::documents);
  module.def("cache_info", &data::cache_info);

  nb::class_<CacheWriter>(module, "CacheWriter")
      .def("__init__",
           [](CacheWriter* self, const path& folder, const CacheInfo& info, std::int64_t shard_rows,
              const std::map<std::string, nb::bytes>& given) {
             Files files;
             for (const auto& [name, bytes] : given) files[name] = {bytes.c_str(), bytes.size()};
             new (self) CacheWriter(folder, info, shard_rows, std::move(files));
           })
      .def("size", &CacheWriter::size)
      .def(
          "add",
          [](CacheWriter& self, nb::handle tokens, nb::handle ids, nb::handle logprobs,
             nb::handle tail, std::optional<double> temperature) {
            const char* op = "CacheWriter.add";
            self.add({view_of(tokens, op, "tokens"), view_of(ids, op, "ids"),
                      view_of(logprobs, op, "logprobs"), view_of(tail, op, "tail_logprob"),
                      temperature});
          },
          nb::arg("tokens"), nb::arg("ids"), nb::arg("logprobs"), nb::arg("tail_logprob").none(),
          nb::arg("temperature").none())
      .def("finish", &CacheWriter::finish);

  nb::class_<TeacherCache>(module, "TeacherCache")
      .def(nb::init<const path&>(), nb::call_guard<nb::gil_scoped_release>())
      .def("info", &TeacherCache::info)
      .def("size", &TeacherCache::size)
      .def("read", [](const TeacherCache& self, std::int64_t sequence) {
        const data::CachedSequence found = self.read(sequence);
        return to_torch({exported(found.tokens), exported(found.ids), exported(found.logprobs),
                         exported(found.tail_logprob), exported(found.samples)});
      });
}

}  // namespace fusel::python
