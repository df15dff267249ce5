// The table that drives every op's tests.

#include "reference.h"

#include <algorithm>
#include <numbers>
#include <numeric>

namespace fusel::test {
namespace {

using Int = std::int64_t;
using Cases = std::vector<OpCase>;
using T = const Tensors&;
using A = const Arrays&;
using At = const Ids&;
using Lane = const Values&;

double total(Lane x) { return std::accumulate(x.begin(), x.end(), 0.0); }
double average(Lane x) { return total(x) / static_cast<double>(x.size()); }
double first_max(Lane x) { return static_cast<double>(std::ranges::max_element(x) - x.begin()); }
double largest(Lane x) { return *std::ranges::max_element(x); }

double log_sum_exp(Lane x) {
  double sum = 0;
  for (const double v : x) sum += std::exp(v);
  return std::log(sum);
}

double dot(Lane a, Lane b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }
Int whole(double x) { return static_cast<Int>(x); }

void add_unary(Cases& cases, Int r, Int c) {
  const auto add = [&](const char* name, Tensor (*op)(const Tensor&), double (*f)(double),
                       Draw draw = Draw::normal) {
    cases.push_back({name,
                     {{{r, c}, draw}},
                     [=](T x) { return op(x[0]); },
                     [=](A x) { return generate({r, c}, [&](At i) { return f(x[0].at(i)); }); }});
  };
  using X = const Tensor&;
  add("exp", exp, [](double x) { return std::exp(x); });
  add("log", log, [](double x) { return std::log(x); }, Draw::positive);
  add("sqrt", sqrt, [](double x) { return std::sqrt(x); }, Draw::positive);
  add("tanh", tanh, [](double x) { return std::tanh(x); });
  add("abs", abs, [](double x) { return std::abs(x); });
  add("relu", relu, [](double x) { return std::max(x, 0.0); });
  add("silu", silu, [](double x) { return x / (1 + std::exp(-x)); });
  add(
      "gelu", [](X x) { return gelu(x); },
      [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; });
  add(
      "gelu_tanh", [](X x) { return gelu(x, Gelu::tanh); },
      [](double x) {
        return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) /
               2;
      });
  add(
      "clamp", [](X x) { return clamp(x, -0.3, 0.7); },
      [](double x) { return std::clamp(x, -0.3, 0.7); });
  add(
      "clamp_above", [](X x) { return clamp(x, {}, 0.1); },
      [](double x) { return std::min(x, 0.1); });
  cases.push_back({"swiglu",
                   {{{r, 2 * c}}},
                   [](T x) { return swiglu(x[0]); },
                   [=](A x) {
                     return generate({r, c}, [&](At i) {
                       const double gate = x[0].at(i);
                       return gate / (1 + std::exp(-gate)) * x[0].at({i[0], i[1] + c});
                     });
                   }});
  add("negate", [](X x) { return -x; }, [](double x) { return -x; });
  add("number_minus", [](X x) { return 2 - x; }, [](double x) { return 2 - x; });
  add("times_number", [](X x) { return x * 0.3; }, [](double x) { return x * 0.3; });
  add("number_over", [](X x) { return 3 / x; }, [](double x) { return 3 / x; }, Draw::positive);
  add("clone", [](X x) { return x.clone(); }, [](double x) { return x; });
  add("to", [](X x) { return x.to(Device::cpu()).to(DType::f64); }, [](double x) { return x; });
}

void add_binary(Cases& cases, Int r, Int c) {
  using O = const Operand&;
  const auto add = [&](const std::string& name, Tensor (*op)(O, O), double (*f)(double, double),
                       Draw draw = Draw::normal) {
    for (const auto& [a, b] :
         {std::pair<Ids, Ids>{{2, r, c}, {2, r, c}}, {{2, r, 1}, {c}}, {{}, {2, r, c}}}) {
      cases.push_back({name + " " + to_string(Shape(a)),
                       {{a, draw}, {b, draw}},
                       [=](T x) { return op(x[0], x[1]); },
                       [=](A x) {
                         return generate({2, r, c},
                                         [&](At i) { return f(x[0].at(i), x[1].at(i)); });
                       },
                       draw != Draw::whole});
    }
  };
  add("add", operator+, [](double a, double b) { return a + b; });
  add("sub", operator-, [](double a, double b) { return a - b; });
  add("mul", operator*, [](double a, double b) { return a * b; });
  add("div", operator/, [](double a, double b) { return a / b; }, Draw::positive);
  add("maximum", maximum, [](double a, double b) { return std::max(a, b); });
  add("minimum", minimum, [](double a, double b) { return std::min(a, b); });
  add("logaddexp", logaddexp, [](double a, double b) { return log_sum_exp({a, b}); });
  add("eq", operator==, [](double a, double b) { return a == b ? 1.0 : 0; }, Draw::whole);
  add("ne", operator!=, [](double a, double b) { return a != b ? 1.0 : 0; }, Draw::whole);
  add("lt", operator<, [](double a, double b) { return a < b ? 1.0 : 0; }, Draw::whole);
  add("le", operator<=, [](double a, double b) { return a <= b ? 1.0 : 0; }, Draw::whole);
  add("gt", operator>, [](double a, double b) { return a > b ? 1.0 : 0; }, Draw::whole);
  add("ge", operator>=, [](double a, double b) { return a >= b ? 1.0 : 0; }, Draw::whole);
  add(
      "logic",
      [](O a, O b) {
        return logical_or(logical_and(a.tensor(), b.tensor()), logical_not(a.tensor()));
      },
      [](double a, double b) { return a == 0 || b != 0 ? 1.0 : 0; }, Draw::whole);
  cases.push_back({"where",
                   {{{r, 1}, Draw::mask}, {{r, c}}, {{c}}},
                   [](T x) { return where(x[0], x[1], x[2]); },
                   [=](A x) {
                     return generate({r, c},
                                     [&](At i) { return x[x[0].at(i) != 0 ? 1 : 2].at(i); });
                   }});
}

void add_reductions(Cases& cases, Int r, Int c) {
  const Ids shape{2, r, c};
  for (const int dim : {1, 2}) {
    const std::string suffix = " " + std::to_string(dim);
    const auto reduces = [&](const char* name, auto op, double (*f)(Lane),
                             Draw draw = Draw::normal) {
      Ids kept = shape;
      kept[dim] = 1;
      cases.push_back(
          {name + suffix,
           {{shape, draw}},
           [=](T x) { return op(x[0], dim - 3); },
           [=](A x) { return generate(kept, [&](At i) { return f(x[0].lane(i, dim)); }); },
           draw != Draw::whole});
    };
    using X = const Tensor&;
    reduces("sum", [](X x, int d) { return sum(x, d, true); }, total);
    reduces("logsumexp", [](X x, int d) { return logsumexp(x, d, true); }, log_sum_exp);
    if (shape[dim] == 0) continue;
    reduces("mean", [](X x, int d) { return unsqueeze(mean(x, d), d); }, average);
    reduces("max", [](X x, int d) { return max(x, d, true).values; }, largest);
    reduces("argmax", [](X x, int d) { return argmax(x, d, true); }, first_max, Draw::whole);

    const auto log_q = [=](A x) {
      Ids kept = shape;
      kept[dim] = 1;
      const Array lse = generate(kept, [&](At i) { return log_sum_exp(x[0].lane(i, dim)); });
      return generate(shape, [&](At i) { return x[0].at(i) - lse.at(i); });
    };
    cases.push_back(
        {"log_softmax" + suffix, {{shape}}, [=](T x) { return log_softmax(x[0], dim); }, log_q});
    cases.push_back(
        {"softmax" + suffix,
         {{shape}},
         [=](T x) { return softmax(x[0], dim); },
         [=](A x) { return generate(shape, [q = log_q(x)](At i) { return std::exp(q.at(i)); }); }});

    Ids top = shape;
    top[dim] = std::min<Int>(shape[dim], 3);
    const auto ranked = [=](Lane x, double sign) {
      Ids order(x.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater{}, [&](Int j) { return sign * x[j]; });
      return order;
    };
    cases.push_back({"topk" + suffix,
                     {{shape}},
                     [=](T x) { return topk(x[0], top[dim], dim).values; },
                     [=](A x) {
                       return generate(top, [&](At i) {
                         const Values lane = x[0].lane(i, dim);
                         return lane[ranked(lane, 1)[i[dim]]];
                       });
                     }});
    cases.push_back({"topk smallest" + suffix,
                     {{shape, Draw::whole}},
                     [=](T x) { return topk(x[0], top[dim], dim, false).indices; },
                     [=](A x) {
                       return generate(top, [&](At i) {
                         return static_cast<double>(ranked(x[0].lane(i, dim), -1)[i[dim]]);
                       });
                     },
                     false});
  }
  const auto of_all = [&](const char* name, Tensor (*op)(const Tensor&), double (*f)(Lane)) {
    cases.push_back({name,
                     {{shape}},
                     [=](T x) { return op(x[0]); },
                     [=](A x) { return Array{{}, {f(x[0].data)}}; },
                     f != first_max});
  };
  of_all("sum all", sum, total);
  if (r * c == 0) return;
  of_all("mean all", mean, average);
  of_all("max all", max, largest);
  of_all("argmax all", argmax, first_max);
}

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
