#pragma once
// The loss of one row and its gradient, written once for every device. A Team holds the row: z is
// the student's logit in a column and t the teacher's logit or probability. It offers
//
//   fold(total, f)           folds total = f(total, tile, z, t) over this thread's tiles
//   column(tile, k)          the column of a tile's k-th value
//   keep_slopes(f)           sums this thread's Terms f(z, t), and keeps their slopes if it can
//   prepare(f)               runs f() on a few threads; all may read the result after await()
//   all_reduce(own, identity, combine, f)
//                            combines all threads' `own`, runs f(group, total) on a few threads,
//                            and gives its result to all
//   write(slope, f, corrections)  stores the gradient corrections(f(z, slope(z, t)), z) for every
//   column owns(column)             whether this group writes that column patch(column, value)
//   stores one value over write()'s mask(ids, count)         makes z read as -inf in those columns
//   from now on group(), reports()       the threads that share slots; whether this one speaks for
//   all await()                  waits for the row, which is already on its way
//
// A team may pad the row with columns where z is -inf and the teacher has no mass.

#include <fusel/losses/kernels/math/slots.h>
#include <fusel/losses/kernels/math/softmax_state.h>

namespace fusel::kernels {

/// Combines f(z, column) over the row.
template <class Team, class V, class Combine, class F>
FUSEL_HD V row_reduce(Team& team, V identity, Combine combine, F f) {
  const V own = team.fold(identity, [=](V total, auto tile, const auto* z, const auto*) {
    const auto term = [=](int k) { return f(z[k], Team::column(tile, k)); };
    return combine(total, tile.fold(identity, combine, term));
  });
  return team.all_reduce(own, identity, combine, [](auto, V total) { return total; });
}

template <class T, class Team>
FUSEL_HD T row_exp_sum(Team& team, T top) {
  return row_reduce(team, T{0}, Add{}, [=](T z, int) { return fast_exp(z - top); });
}

/// Probabilities are a mass below a top of 0. A negative one counts as NaN.
template <class T, class Tile>
FUSEL_HD SoftmaxState<T> with_probs(SoftmaxState<T> mass, Tile tile, const T* p) {
  const auto checked = [=](int k) { return p[k] < 0 ? not_a_number<T>() : p[k]; };
  return {0, mass.sum + tile.fold(T{0}, Add{}, checked)};
}

template <class T, class Team>
FUSEL_HD RowStats<T> row_stats(Team& team, const RowLoss& args, const RowContext<T>& context) {
  RowStats<T> stats;
  if (args.objective.smoothing == 0 && !args.objective.metrics) return stats;
  const T label_logit = context.label < 0 ? 0 : args.student.get<T>(context.id, context.label);
  const T top = row_reduce(team, -infinity<T>(), Larger{}, [](T z, int) { return z; });
  if (args.objective.smoothing > 0) {
    const Pair<T> finite = row_reduce(team, Pair<T>{}, Add{}, [=](T z, int) {
      return z == -infinity<T>() ? Pair<T>{} : Pair<T>{1, z - top};
    });
    stats.finite_columns = finite.first;
    stats.mean_logit = top + finite.second / finite.first;
  }
  if (args.objective.metrics) {
    const Pair<T> sums = row_reduce(team, Pair<T>{}, Add{}, [=](T z, int) {
      const auto e = Prob<T>::from_log(z - top);
      return Pair<T>{e.value, e.times(e.log)};
    });
    stats.entropy = std::log(sums.first) - sums.second / sums.first;
    const T ahead = row_reduce(team, T{0}, Add{}, [=, label = context.label](T z, int column) {
      return T((column < label && z >= label_logit) || (column > label && z > label_logit));
    });
    stats.correct = context.label >= 0 && ahead == 0;
  }
  return stats;
}

/// Labels, a top-k teacher, or both.
template <class T, class Team>
FUSEL_HD void sparse_row(Team& team, const RowLoss& args, RowId id, Slots<T> slots) {
  const RowContext<T>& context = team.prepare([&] { return RowContext<T>(args, id); });
  slots.load(team.group(), args, id,
             [&](int, int column) { return args.student.get<T>(id, column); });
  team.await();
  const RowStats<T> stats = row_stats(team, args, context);
  team.mask(slots.id, slots.k + 1);

  const T inv_temperature = slots.k > 0 ? T(args.objective.inv_temperature) : 1;
  const bool two_temperatures = inv_temperature != 1 && args.objective.hard_weight != 0;
  const MergeStates<T> add{inv_temperature};
  const SoftmaxState<T> own =
      team.fold(SoftmaxState<T>{}, [=](SoftmaxState<T> total, auto tile, const T* z, const T*) {
        return add.with(total, tile, z);
      });
  T hard_sum = 0;
  if (two_temperatures) {
    const T top =
        team.all_reduce(own.top, -infinity<T>(), Larger{}, [](auto, T all) { return all; });
    hard_sum = row_exp_sum(team, finite_or_zero(top));
  }

  const GradCoefficients<T>& bulk =
      team.all_reduce(own, SoftmaxState<T>{}, add, [&](auto group, SoftmaxState<T> mass) {
        const Solution<T> solution =
            slots.solve(group, args, context,
                        {mass.top, mass.sum, two_temperatures ? hard_sum : mass.sum}, stats);
        if (team.reports()) report(args, context, solution.hard_loss, solution.soft_loss, stats);
        return GradCoefficients<T>{
            .coef_q = solution.coef_soft + (two_temperatures ? 0 : solution.coef_hard),
            .corrections{two_temperatures ? solution.coef_hard : 0, finite_or_zero(mass.top),
                         solution.uniform, inverse_cap<T>(args.student)}};
      });
  if (!args.gradient) return;

  const T coef_exp = bulk.coef_q, top = bulk.corrections.top;
  team.write([](T, T) { return T{0}; },
             [=](T z, T) { return coef_exp * fast_exp(z - top, inv_temperature); },
             bulk.corrections);
  team.group().sync();
  slots.each(team.group(), slots.k + 1, [&](int i) {
    if (!team.owns(slots.id[i])) return;
    const T gradient = bulk.corrections.through_cap(slots.gradient[i], slots.logit[i]);
    team.patch(slots.id[i], gradient);
    if (args.label_gradient && slots.id[i] == context.label) {
      args.label_gradient.set(context.id.batch, gradient);
    }
  });
}

/// One side's distribution at the soft temperature.
template <class T>
struct Softmax {
  T top, sum, log_sum;

  FUSEL_HD explicit Softmax(SoftmaxState<T> mass)
      : top(mass.top), sum(mass.sum), log_sum(std::log(sum)) {}
  FUSEL_HD Prob<T> at(T z, T inv_temperature) const {
    return Prob<T>::from_log((z - top) * inv_temperature - log_sum);
  }
};

/// Calls f with the function that gives a column's Term from its z and t.
template <class T, class F>
FUSEL_HD void with_terms(const RowLoss& args, Softmax<T> q, Softmax<T> p, F f) {
  const Objective& objective = args.objective;
  const T inv_temperature = T(objective.inv_temperature);
  with_divergence<T>(objective.divergence, objective.beta, [&](auto divergence) {
    if (args.target == Target::probs) {
      const T unit = takes_any_mass(objective.divergence) ? 1 : 1 / p.sum;
      f([=](T z, T t) {
        return divergence(Prob<T>::from_value(t * unit), q.at(z, inv_temperature));
      });
    } else {
      f([=](T z, T t) { return divergence(p.at(t, inv_temperature), q.at(z, inv_temperature)); });
    }
  });
}

/// NaN if there is one anywhere in the row, or if a side has no distribution. Otherwise 0.
template <class T>
FUSEL_HD T poison(const RowLoss& args, Softmax<T> q, Softmax<T> p) {
  const bool as_given = args.target == Target::probs && takes_any_mass(args.objective.divergence);
  return 0 * (q.log_sum + (as_given ? p.sum : p.log_sum + 1 / p.sum));
}

template <class T, class Team, class F>
FUSEL_HD void write_full_gradient(Team& team, const RowLoss& args, const RowContext<T>& context,
                                  Softmax<T> q, F term, const GradCoefficients<T>& coefs,
                                  const Pair<T>& at_label) {
  const T inv_temperature = T(args.objective.inv_temperature);
  const T coef_slope = coefs.coef_slope, coef_q = coefs.coef_q;
  const auto slope = [=](T z, T t) { return term(z, t).slope; };
  const auto gradient = [=](T z, T slope) {
    return coef_slope * slope + coef_q * q.at(z, inv_temperature).value;
  };
  team.write(slope, gradient, coefs.corrections);
  if (args.objective.hard_weight == 0 || !team.owns(context.label)) return;
  team.group().sync();
  if (team.group().lane() != 0) return;
  const auto [z, t] = at_label;
  const T entry = coefs.corrections(gradient(z, slope(z, t)) - coefs.coef_label, z);
  team.patch(context.label, entry);
  if (args.label_gradient) args.label_gradient.set(context.id.batch, entry);
}

/// A teacher with a value for every column, and perhaps labels.
template <class T, class Team>
FUSEL_HD void full_row(Team& team, const RowLoss& args, RowId id) {
  const Objective& objective = args.objective;
  const bool has_hard = objective.hard_weight != 0, has_probs = args.target == Target::probs;
  const auto& given = team.prepare([&] {
    const RowContext<T> context(args, id);
    Pair<T> at_label{};
    if (has_hard)
      at_label = {args.student.get<T>(id, context.label), args.teacher.get<T>(id, context.label)};
    return std::pair{context, at_label};
  });
  const RowContext<T>& context = given.first;
  const Pair<T>& at_label = given.second;
  team.await();
  const RowStats<T> stats = row_stats(team, args, context);

  const T inv_temperature = T(objective.inv_temperature);
  const MergeStates<T> add{inv_temperature};
  using States = Pair<SoftmaxState<T>>;
  const auto weigh = [&](auto with_teacher) {
    return team.fold(States{}, [=](States total, auto tile, const T* z, const T* t) {
      return States{add.with(total.first, tile, z), with_teacher(total.second, tile, t)};
    });
  };
  const States masses = has_probs ? weigh([](auto... x) { return with_probs(x...); })
                                  : weigh([=](auto... x) { return add.with(x...); });
  const Pair<Softmax<T>>& sides = team.all_reduce(masses, States{}, add, [](auto, States all) {
    return Pair<Softmax<T>>{Softmax<T>(all.first), Softmax<T>(all.second)};
  });
  const Softmax<T>&q = sides.first, &p = sides.second;
  const bool two_temperatures = has_hard && inv_temperature != 1;
  const T hard_sum = two_temperatures ? row_exp_sum(team, q.top) : q.sum;

  Pair<T> own{};
  with_terms(args, q, p, [&](auto term) { own = team.keep_slopes(term); });
  const GradCoefficients<T>& coefs =
      team.all_reduce(own, Pair<T>{}, Add{}, [&](auto, Pair<T> total) {
        Hard<T> hard;
        const T log_sum = two_temperatures ? std::log(hard_sum) : q.log_sum;
        if (has_hard) hard = Hard<T>(objective, q.top, log_sum, at_label.first, stats);
        if (team.reports())
          report(args, context, hard.loss, total.first + poison(args, q, p), stats);
        const T coef_hard = context.factor * T(objective.hard_weight);
        const T coef_slope = context.factor * T(objective.soft_weight) * inv_temperature;
        return GradCoefficients<T>{
            .coef_q =
                (inv_temperature == 1 ? coef_hard * hard.coef_q : 0) - coef_slope * total.second,
            .coef_slope = coef_slope,
            .coef_label = coef_hard * hard.coef_label,
            .corrections{two_temperatures ? coef_hard * hard.coef_q / hard_sum : 0, q.top,
                         has_hard ? coef_hard * hard.uniform : 0, inverse_cap<T>(args.student)}};
      });
  if (!args.gradient) return;
  with_terms(args, q, p, [&](auto term) {
    write_full_gradient(team, args, context, q, term, coefs, at_label);
  });
}

/// A skipped row is never read, so whatever it holds, its loss and gradient are exactly 0.
template <class T, int Width, class Group>
FUSEL_HD void skip_row(Group group, const RowLoss& args, RowId id, bool reports, Index first,
                       Index count) {
  if (reports) report(args, RowContext<T>(args, id), T{0}, T{0}, {});
  if (!args.gradient || args.gradient.of_chunk) return;
  Row<T, Width, Group>{0, count, group}.map(args.gradient[id].at(first), [] { return T{0}; });
}

}  // namespace fusel::kernels
