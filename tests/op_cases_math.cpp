// The table's elementwise ops and reductions.

#include "op_cases.h"

namespace fusel::test::cases {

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
  add("sin", sin, [](double x) { return std::sin(x); });
  add("cos", cos, [](double x) { return std::cos(x); });
  add("sigmoid", sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); });
  add("cube", [](X x) { return pow(x, 3); }, [](double x) { return x * x * x; });
  add("power_of_two", [](X x) { return pow(2, x); }, [](double x) { return std::exp2(x); });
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
  add("pow", pow, [](double a, double b) { return std::pow(a, b); }, Draw::positive);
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
  const auto elementwise = [&](const char* name, std::vector<Input> inputs,
                               std::function<Tensor(T)> op, double (*f)(double, double)) {
    cases.push_back({name, std::move(inputs), std::move(op), [=](A x) {
                       return generate({r, c}, [&](At i) { return f(x[0].at(i), x[1].at(i)); });
                     }});
  };
  elementwise(
      "masked_fill", {{{r, c}}, {{c}, Draw::mask}}, [](T x) { return masked_fill(x[0], x[1], -3); },
      [](double x, double mask) { return mask != 0 ? -3 : x; });
  elementwise(
      "mse_loss", {{{r, c}}, {{c}}},
      [](T x) { return mse_loss(x[0], x[1], Reduction::none).to(x[0].dtype()); },
      [](double a, double b) { return (a - b) * (a - b); });
  elementwise(
      "assignments", {{{r, c}}, {{c}, Draw::positive}},
      [](T x) {
        Tensor y = x[0].to(DType::f64).clone();
        return (((y += x[1]) *= x[1]) -= 1) /= x[1];
      },
      [](double a, double b) { return ((a + b) * b - 1) / b; });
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
    reduces(
        "norm", [](X x, int d) { return norm(x, 2, d, true); },
        [](Lane x) { return std::sqrt(dot(x, x)); });
    reduces(
        "norm 3", [](X x, int d) { return norm(x, 3, d, true); },
        [](Lane x) {
          return std::cbrt(std::accumulate(x.begin(), x.end(), 0.0, [](double sum, double v) {
            return sum + std::abs(v * v * v);
          }));
        });
    cases.push_back({"cumsum" + suffix,
                     {{shape}},
                     [=](T x) { return cumsum(x[0], dim - 3); },
                     [=](A x) {
                       Array y = x[0];
                       const Int step = dim == 1 ? c : 1;
                       for (Int i = 0; i < std::ssize(y.data); ++i)
                         y.data[i] += i / step % shape[dim] > 0 ? y.data[i - step] : 0;
                       return y;
                     }});
    if (shape[dim] == 0) continue;
    Ids picked = shape;
    picked[dim] = 4;
    cases.push_back({"index_select" + suffix,
                     {{shape}, {{4}, Draw::index, shape[dim]}},
                     [=](T x) { return index_select(x[0], dim, x[1]); },
                     [=](A x) {
                       return generate(picked, [&](Ids i) {
                         i[dim] = whole(x[1].data[i[dim]]);
                         return x[0].at(i);
                       });
                     }});
    reduces("min", [](X x, int d) { return min(x, d, true).values; }, smallest);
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
  cases.push_back({"cosine_similarity",
                   {{{r, c}, Draw::positive}, {{c}, Draw::positive}},
                   [](T x) { return cosine_similarity(x[0], x[1]).to(x[0].dtype()); },
                   [=](A x) {
                     return generate({r}, [&](At i) {
                       const Values a = x[0].lane({i[0], 0}, 1), &b = x[1].data;
                       return dot(a, b) / std::sqrt(dot(a, a) * dot(b, b));
                     });
                   }});
  of_all("mean all", mean, average);
  of_all("max all", max, largest);
  of_all("min all", min, smallest);
  of_all("argmax all", argmax, first_max);
}

}  // namespace fusel::test::cases
