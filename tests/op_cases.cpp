// The table that drives every op's tests.

#include "op_cases.h"

#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/projection.h>

namespace fusel::test {
namespace {

using namespace cases;

void add_norms(Cases& cases, Int r, Int c) {
  const auto normalized = [=](A x, bool centred) {
    Array y{{r, c}, {}};
    for (Int i = 0; i < r; ++i) {
      Values row = x[0].lane({i, 0}, 1);
      const double mean = centred ? average(row) : 0;
      for (double& v : row) v -= mean;
      const double deviation = std::sqrt(dot(row, row) / static_cast<double>(c) + 0.01);
      for (Int j = 0; j < c; ++j)
        y.data.push_back(row[j] / deviation * (x.size() > 1 ? x[1].data[j] : 1) +
                         (x.size() > 2 ? x[2].data[j] : 0));
    }
    return y;
  };
  cases.push_back({"layer_norm",
                   {{{r, c}}, {{c}}, {{c}}},
                   [](T x) { return layer_norm(x[0], x[1], x[2], 0.01); },
                   [=](A x) { return normalized(x, true); }});
  cases.push_back({"layer_norm bare",
                   {{{r, c}}},
                   [](T x) { return layer_norm(x[0], {}, {}, 0.01); },
                   [=](A x) { return normalized(x, true); }});
  cases.push_back({"rms_norm",
                   {{{r, c}}, {{c}}},
                   [](T x) { return rms_norm(x[0], x[1], 0.01); },
                   [=](A x) { return normalized(x, false); }});
  cases.push_back(
      {"rms_norm with an offset and a residual",
       {{{r, c}}, {{c}}, {{r, c}}},
       [](T x) { return rms_norm(x[0], x[1], {.eps = 0.01, .offset = 1, .residual = x[2]}); },
       [=](A x) {
         const Array n = normalized({x[0]}, false);
         return generate({r, c}, [&](At i) { return n.at(i) * (1 + x[1].at(i)) + x[2].at(i); });
       }});
  // Two query heads, a key head and a value head, each of two pairs.
  const Ids shape{1, r, 4, 4};
  cases.push_back({"norm_rotary",
                   {{shape}, {{4}}, {{4}}, {{r, 2}, Draw::whole}, {{r, 2}, Draw::whole}},
                   [](T x) { return norm_rotary(x[0], {1, x[1], x[2], 0.01, 0, x[3], x[4]}); },
                   [=](A x) {
                     return generate(shape, [&](At i) {
                       if (i[2] == 3) return x[0].at(i);
                       const Values head = x[0].lane(i, 3), &weight = x[i[2] < 2 ? 1 : 2].data;
                       const auto n = [&](Int j) {
                         return head[j] * weight[j] / std::sqrt(dot(head, head) / 4 + 0.01);
                       };
                       const Ids angle{i[1], i[3] % 2};
                       return n(i[3]) * x[3].at(angle) +
                              (i[3] < 2 ? -1 : 1) * n(i[3] ^ 2) * x[4].at(angle);
                     });
                   }});
}

void add_products(Cases& cases, Int r, Int c) {
  const auto times = [](T x) { return matmul(x[0], x[1]); };
  cases.push_back({"linear",
                   {{{2, r, c}}, {{5, c}}, {{5}}},
                   [](T x) { return linear(x[0], x[1], x[2]); },
                   [=](A x) {
                     return generate({2, r, 5}, [&](At i) {
                       return dot(x[0].lane(i, 2), x[1].lane({i[2], 0}, 1)) + x[2].data[i[2]];
                     });
                   }});
  cases.push_back({"add_linear",
                   {{{r, 5}}, {{r, c}}, {{5, c}}},
                   [](T x) { return add_linear(x[0], x[1], x[2]); },
                   [=](A x) {
                     return generate({r, 5}, [&](At i) {
                       return x[0].at(i) + dot(x[1].lane(i, 1), x[2].lane({i[1], 0}, 1));
                     });
                   }});
  cases.push_back({"project, with a scale",
                   {{{r, c}}, {{5, c}}, {{5}}, {{r, 5}}},
                   [](T x) { return project({x[0]}, Tensors{x[1]}, {x[2]}, x[3], 0.5); },
                   [=](A x) {
                     return generate({r, 5}, [&](At i) {
                       return x[3].at(i) +
                              (dot(x[0].lane(i, 1), x[1].lane({i[1], 0}, 1)) + x[2].at(i)) / 2;
                     });
                   }});
  cases.push_back({"linear_swiglu",
                   {{{r, 3}}, {{c, 3}}, {{c, 3}}},
                   [](T x) { return linear_swiglu(x[0], x[1], x[2]); },
                   [=](A x) {
                     return generate({r, c}, [&](At i) {
                       const auto times = [&](int w) {
                         return dot(x[0].lane({i[0], 0}, 1), x[w].lane({i[1], 0}, 1));
                       };
                       return times(1) / (1 + std::exp(-times(1))) * times(2);
                     });
                   }});
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::relu}) {
    cases.push_back({"linear_glu " + std::to_string(static_cast<int>(activation)),
                     {{{r, 3}}, {{2 * c, 3}}, {{2 * c}}},
                     [=](T x) { return linear_glu(x[0], {x[1]}, {x[2]}, activation); },
                     [=](A x) {
                       return generate({r, c}, [&](At i) {
                         const auto half = [&](Int row) {
                           return dot(x[0].lane({i[0], 0}, 1), x[1].lane({row, 0}, 1)) +
                                  x[2].data[row];
                         };
                         const Tensor gate = from_vector(Values{half(i[1])});
                         return activate(gate, activation).item<double>() * half(c + i[1]);
                       });
                     }});
  }
  cases.push_back({"packed_linear",
                   {{{r, c}}, {{5, c}}, {{3, c}}, {{5}}, {{3}}},
                   [](T x) { return packed_linear(x[0], {x[1], x[2]}, {x[3], x[4]}); },
                   [=](A x) {
                     return generate({r, 8}, [&](At i) {
                       const Int part = i[1] / 5, row = i[1] % 5;
                       return dot(x[0].lane(i, 1), x[1 + part].lane({row, 0}, 1)) +
                              x[3 + part].data[row];
                     });
                   }});
  cases.push_back({"matmul", {{{r, 3}}, {{3, c}}}, times, [=](A x) {
                     return generate({r, c},
                                     [&](At i) { return dot(x[0].lane(i, 1), x[1].lane(i, 0)); });
                   }});
  cases.push_back({"matmul batched", {{{2, 1, r, c}}, {{3, c, 2}}}, times, [=](A x) {
                     return generate({2, 3, r, 2}, [&](At i) {
                       return dot(x[0].lane(i, 3), x[1].lane({i[1], 0, i[3]}, 1));
                     });
                   }});
  cases.push_back({"matmul by a vector", {{{r, c}}, {{c}}}, times, [=](A x) {
                     return generate({r},
                                     [&](At i) { return dot(x[0].lane({i[0], 0}, 1), x[1].data); });
                   }});
  cases.push_back({"matmul of a vector", {{{r}}, {{2, r, c}}}, times, [=](A x) {
                     return generate({2, c}, [&](At i) {
                       return dot(x[0].data, x[1].lane({i[0], 0, i[1]}, 1));
                     });
                   }});
}

void add_indexing(Cases& cases, Int r, Int c) {
  if (r > 0) {
    cases.push_back({"embedding",
                     {{{r, c}}, {{2, 4}, Draw::index, r}},
                     [](T x) { return embedding(x[0], x[1]); },
                     [=](A x) {
                       return generate({2, 4, c}, [&](At i) {
                         return x[0].at({whole(x[1].at({i[0], i[1]})), i[2]});
                       });
                     }});
  }
  if (c == 0) return;
  cases.push_back({"gather",
                   {{{r + 1, c}}, {{r, 5}, Draw::index, c}},
                   [](T x) { return gather(x[0], 1, x[1]); },
                   [=](A x) {
                     return generate({r, 5},
                                     [&](At i) { return x[0].at({i[0], whole(x[1].at(i))}); });
                   }});
  const auto scattered = [=](A x, bool adds) {
    Array y = x[0];
    generate(x[1].shape, [&](At i) {
      double& to = y.data[i[0] * c + whole(x[1].at(i))];
      return to = (adds ? to : 0) + x[2].at(i);
    });
    return y;
  };
  cases.push_back({"scatter",
                   {{{r, c}}, {{r, (c + 1) / 2}, Draw::distinct, c}, {{r, c}}},
                   [](T x) { return scatter(x[0], 1, x[1], x[2]); },
                   [=](A x) { return scattered(x, false); }});
  cases.push_back({"scatter_add",
                   {{{r, c}}, {{r, 6}, Draw::index, c}, {{r, 6}}},
                   [](T x) { return scatter_add(x[0], -1, x[1], x[2]); },
                   [=](A x) { return scattered(x, true); }});
}

void add_attention(Cases& cases, Int r, Int c) {
  const Int width = std::min<Int>(c, 20);
  const Ids queries{2, r, 4, width}, keys{2, r, 2, width};
  cases.push_back({"causal_attention",
                   {{queries}, {keys}, {keys}},
                   [](T x) { return causal_attention(x[0], x[1], x[2], 0.2); },
                   [=](A x) {
                     return generate(queries, [&](At i) {
                       Values scores;
                       for (Int t = 0; t <= i[1]; ++t)
                         scores.push_back(
                             0.2 * dot(x[0].lane(i, 3), x[1].lane({i[0], t, i[2] / 2, 0}, 3)));
                       const double lse = log_sum_exp(scores);
                       for (double& score : scores) score = std::exp(score - lse);
                       return dot(scores, x[2].lane({i[0], 0, i[2] / 2, i[3]}, 1));
                     });
                   }});
  // The second row has two documents, and the window is 5.
  const Int cut = r / 3;
  AttentionMask mask{.window = 5, .documents = {r, cut, r - cut}};
  std::erase(mask.documents, 0);
  cases.push_back({"packed_attention",
                   {{{2, r, 8, width}}},
                   [=](T x) { return packed_attention(x[0], 2, 0.2, mask); },
                   [=](A x) {
                     return generate(queries, [&](At i) {
                       const Int first = std::max(i[1] - 4, i[0] == 1 && i[1] >= cut ? cut : 0);
                       double sum = 0, weights = 0;
                       for (Int t = first; t <= i[1]; ++t) {
                         const double weight = std::exp(
                             0.2 * dot(x[0].lane(i, 3), x[0].lane({i[0], t, 4 + i[2] / 2, 0}, 3)));
                         sum += weight * x[0].at({i[0], t, 6 + i[2] / 2, i[3]});
                         weights += weight;
                       }
                       return sum / weights;
                     });
                   }});
  const Ids shape{2, r, 3, 2 * width};
  for (const Int heads : {3, 2}) {
    cases.push_back({"rotary of " + std::to_string(heads),
                     {{shape}, {{r, width}, Draw::whole}, {{r, width}, Draw::whole}},
                     [=](T x) {
                       return heads == 3 ? rotary(x[0], x[1], x[2])
                                         : rotary(x[0], x[1], x[2], heads);
                     },
                     [=](A x) {
                       return generate(shape, [&](At i) {
                         if (i[2] >= heads) return x[0].at(i);
                         const Ids angle{i[1], i[3] % width},
                             partner{i[0], i[1], i[2], (i[3] + width) % (2 * width)};
                         return x[0].at(i) * x[1].at(angle) +
                                (i[3] < width ? -1 : 1) * x[0].at(partner) * x[2].at(angle);
                       });
                     }});
  }
  const Ids longer{2, r, 3, 2 * width + 2};
  cases.push_back({"rotary of a part, with a table for each row",
                   {{longer}, {{2, r, width}, Draw::whole}, {{2, r, width}, Draw::whole}},
                   [](T x) { return rotary(x[0], x[1], x[2]); },
                   [=](A x) {
                     return generate(longer, [&](At i) {
                       if (i[3] >= 2 * width) return x[0].at(i);
                       const Ids angle{i[0], i[1], i[3] % width},
                           partner{i[0], i[1], i[2], (i[3] + width) % (2 * width)};
                       return x[0].at(i) * x[1].at(angle) +
                              (i[3] < width ? -1 : 1) * x[0].at(partner) * x[2].at(angle);
                     });
                   }});
}

void add_views(Cases& cases, Int r, Int c) {
  using X = const Tensor&;
  const auto add = [&](const char* name, auto op, const Ids& shape, auto source) {
    cases.push_back(
        {name,
         {{{4, r, c}}},
         [=](T x) { return op(x[0]); },
         [=](A x) { return generate(shape, [&](At i) { return x[0].at(source(i)); }); }});
  };
  add(
      "transpose", [](X x) { return transpose(x, 0, -1); }, {c, r, 4},
      [](At i) { return Ids{i[2], i[1], i[0]}; });
  add(
      "permute", [](X x) { return permute(x, {2, 0, 1}); }, {c, 4, r},
      [](At i) { return Ids{i[1], i[2], i[0]}; });
  add(
      "narrow", [](X x) { return narrow(x, 0, 1, 2); }, {2, r, c},
      [](At i) { return Ids{i[0] + 1, i[1], i[2]}; });
  add(
      "slice", [](X x) { return slice(x, 2, 1, 99999, 2); }, {4, r, c / 2},
      [](At i) { return Ids{i[0], i[1], 2 * i[2] + 1}; });
  add(
      "select", [](X x) { return select(x, 0, -2); }, {r, c},
      [](At i) { return Ids{2, i[0], i[1]}; });
  add(
      "reshape", [=](X x) { return reshape(x, {2, 2 * r, c}); }, {2, 2 * r, c},
      [=](At i) { return Ids{2 * i[0] + i[1] / r, i[1] % r, i[2]}; });
  add(
      "view", [=](X x) { return view(x, {2, 2, r, c}); }, {2, 2, r, c},
      [](At i) { return Ids{2 * i[0] + i[1], i[2], i[3]}; });
  add(
      "flatten", [](X x) { return flatten(x, 1); }, {4, r * c},
      [=](At i) { return Ids{i[0], i[1] / c, i[1] % c}; });
  add(
      "expand", [](X x) { return expand(unsqueeze(x, 1), {2, -1, 3, -1, -1}); }, {2, 4, 3, r, c},
      [](At i) { return Ids{i[1], i[3], i[4]}; });
  cases.push_back({"cat",
                   {{{r, c}}, {{r, 2}}},
                   [](T x) { return cat(x, 1); },
                   [=](A x) {
                     return generate({r, c + 2}, [&](At i) {
                       return i[1] < c ? x[0].at(i) : x[1].at({i[0], i[1] - c});
                     });
                   }});
  cases.push_back(
      {"stack",
       {{{r, c}}, {{r, c}}},
       [](T x) { return stack(x, -1); },
       [=](A x) { return generate({r, c, 2}, [&](At i) { return x[i[2]].at({i[0], i[1]}); }); }});
}

}  // namespace

std::vector<OpCase> op_cases(std::int64_t rows, std::int64_t cols) {
  Cases cases;
  for (const auto add : {add_unary, add_binary, add_reductions, add_norms, add_products,
                         add_indexing, add_attention, add_views}) {
    add(cases, rows, cols);
  }
  return cases;
}

}  // namespace fusel::test
