#pragma once
// The loss of one row and its gradient, written once for every device. A Team holds the row: z is
// the student's logit in a column and t the teacher's logit or probability. It offers
//
//   fold(total, f)           folds total = f(total, tile, z, t) over this thread's tiles
//   column(tile, k)          the column of a tile's k-th value
//   keep_slopes(f)           sums this thread's Terms f(z, t), and keeps their slopes if it can
//   prepare(f)               runs f() on a few threads; all may read the result after await()
//   conclude(own, identity, combine, f)
//                            combines all threads' `own`, runs f(group, total) on a few threads,
//                            and gives its result to all
//   write(slope, f, extras)  stores the gradient extras(f(z, slope(z, t)), z) for every column
//   owns(column)             whether this group writes that column
//   patch(column, value)     stores one value over write()'s
//   hide(ids, count)         makes z read as -inf in those columns from now on
//   group(), reports()       the threads that share slots; whether this one speaks for all
//   await()                  waits for the row, which is already on its way
//
// A team may pad the row with columns where z is -inf and the teacher has no mass.

#include <fusel/losses/kernels/mass.h>
#include <fusel/losses/kernels/slots.h>

namespace fusel::kernels {

/// Combines f(z, column) over the row.
template <class Team, class V, class Combine, class F>
FUSEL_HD V row_reduce(Team& team, V identity, Combine combine, F f) {
  const V own = team.fold(identity, [=](V total, auto tile, const auto* z, const auto*) {
    const auto term = [=](int k) { return f(z[k], Team::column(tile, k)); };
    return combine(total, tile.fold(identity, combine, term));
  });
  return team.conclude(own, identity, combine, [](auto, V total) { return total; });
}

template <class T, class Team>
FUSEL_HD T row_exp_sum(Team& team, T top) {
  return row_reduce(team, T{0}, Add{}, [=](T z, int) { return fast_exp(z - top); });
}

/// Probabilities are a mass below a top of 0. A negative one counts as NaN.
template <class T, class Tile>
FUSEL_HD Mass<T> with_probs(Mass<T> mass, Tile tile, const T* p) {
  const auto checked = [=](int k) { return p[k] < 0 ? not_a_number<T>() : p[k]; };
  return {0, mass.sum + tile.fold(T{0}, Add{}, checked)};
}

template <class T, class Team>
FUSEL_HD Survey<T> survey_row(Team& team, const RowLoss& args, const Task<T>& task) {
  Survey<T> survey;
  if (args.objective.smoothing == 0 && !args.objective.metrics) return survey;
  const T label_logit = task.label < 0 ? 0 : args.student.get<T>(task.id, task.label);
  const T top = row_reduce(team, -infinity<T>(), Larger{}, [](T z, int) { return z; });
  if (args.objective.smoothing > 0) {
    const Pair<T> finite = row_reduce(team, Pair<T>{}, Add{}, [=](T z, int) {
      return z == -infinity<T>() ? Pair<T>{} : Pair<T>{1, z - top};
    });
    survey.finite_columns = finite.first;
    survey.mean_logit = top + finite.second / finite.first;
  }
  if (args.objective.metrics) {
    const Pair<T> sums = row_reduce(team, Pair<T>{}, Add{}, [=](T z, int) {
      const auto e = Prob<T>::from_log(z - top);
      return Pair<T>{e.value, e.times(e.log)};
    });
    survey.entropy = std::log(sums.first) - sums.second / sums.first;
    const T ahead = row_reduce(team, T{0}, Add{}, [=, label = task.label](T z, int column) {
      return T((column < label && z >= label_logit) || (column > label && z > label_logit));
    });
    survey.correct = task.label >= 0 && ahead == 0;
  }
  return survey;
}

/// Labels, a top-k teacher, or both.
template <class T, class Team>
FUSEL_HD void sparse_row(Team& team, const RowLoss& args, RowId id, Slots<T> slots) {
  const Task<T>& task = team.prepare([&] { return Task<T>(args, id); });
  slots.load(team.group(), args, id,
             [&](int, int column) { return args.student.get<T>(id, column); });
  team.await();
  const Survey<T> survey = survey_row(team, args, task);
  team.hide(slots.id, slots.k + 1);

  const T cooling = slots.k > 0 ? T(args.objective.inverse_temperature) : 1;
  const bool two_temperatures = cooling != 1 && args.objective.hard_weight != 0;
  const AddMass<T> add{cooling};
  const Mass<T> own = team.fold(Mass<T>{}, [=](Mass<T> total, auto tile, const T* z, const T*) {
    return add.with(total, tile, z);
  });
  T hard_sum = 0;
  if (two_temperatures) {
    const T top = team.conclude(own.top, -infinity<T>(), Larger{}, [](auto, T all) { return all; });
    hard_sum = row_exp_sum(team, finite_or_zero(top));
  }

  const Spreading<T>& bulk = team.conclude(own, Mass<T>{}, add, [&](auto group, Mass<T> mass) {
    const Solution<T> solution = slots.solve(
        group, args, task, {mass.top, mass.sum, two_temperatures ? hard_sum : mass.sum}, survey);
    if (team.reports()) report(args, task, solution.hard_loss, solution.soft_loss, survey);
    return Spreading<T>{.of_q = solution.of_soft + (two_temperatures ? 0 : solution.of_hard),
                        .extras{two_temperatures ? solution.of_hard : 0, finite_or_zero(mass.top),
                                solution.uniform, inverse_cap<T>(args.student)}};
  });
  if (!args.gradient) return;

  const T of_exp = bulk.of_q, top = bulk.extras.top;
  team.write([](T, T) { return T{0}; }, [=](T z, T) { return of_exp * fast_exp(z - top, cooling); },
             bulk.extras);
  team.group().sync();
  slots.each(team.group(), slots.k + 1, [&](int i) {
    if (!team.owns(slots.id[i])) return;
    const T gradient = bulk.extras.through_cap(slots.gradient[i], slots.logit[i]);
    team.patch(slots.id[i], gradient);
    if (args.label_gradient && slots.id[i] == task.label) {
      args.label_gradient.set(task.id.batch, gradient);
    }
  });
}

/// One side's distribution at the soft temperature.
template <class T>
struct Softmax {
  T top, sum, log_sum;

  FUSEL_HD explicit Softmax(Mass<T> mass) : top(mass.top), sum(mass.sum), log_sum(std::log(sum)) {}
  FUSEL_HD Prob<T> at(T z, T cooling) const {
    return Prob<T>::from_log((z - top) * cooling - log_sum);
  }
};

/// Calls f with the function that gives a column's Term from its z and t.
template <class T, class F>
FUSEL_HD void with_terms(const RowLoss& args, Softmax<T> q, Softmax<T> p, F f) {
  const Objective& objective = args.objective;
  const T cooling = T(objective.inverse_temperature);
  with_divergence<T>(objective.divergence, objective.beta, [&](auto divergence) {
    if (args.target == Target::probs) {
      const T unit = takes_any_mass(objective.divergence) ? 1 : 1 / p.sum;
      f([=](T z, T t) { return divergence(Prob<T>::from_value(t * unit), q.at(z, cooling)); });
    } else {
      f([=](T z, T t) { return divergence(p.at(t, cooling), q.at(z, cooling)); });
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
FUSEL_HD void write_dense(Team& team, const RowLoss& args, const Task<T>& task, Softmax<T> q,
                          F term, const Spreading<T>& spreading, const Pair<T>& at_label) {
  const T cooling = T(args.objective.inverse_temperature);
  const T of_slope = spreading.of_slope, of_q = spreading.of_q;
  const auto slope = [=](T z, T t) { return term(z, t).slope; };
  const auto gradient = [=](T z, T slope) {
    return of_slope * slope + of_q * q.at(z, cooling).value;
  };
  team.write(slope, gradient, spreading.extras);
  if (args.objective.hard_weight == 0 || !team.owns(task.label)) return;
  team.group().sync();
  if (team.group().lane() != 0) return;
  const auto [z, t] = at_label;
  const T entry = spreading.extras(gradient(z, slope(z, t)) - spreading.of_label, z);
  team.patch(task.label, entry);
  if (args.label_gradient) args.label_gradient.set(task.id.batch, entry);
}

/// A teacher with a value for every column, and perhaps labels.
template <class T, class Team>
FUSEL_HD void dense_row(Team& team, const RowLoss& args, RowId id) {
  const Objective& objective = args.objective;
  const bool has_hard = objective.hard_weight != 0, has_probs = args.target == Target::probs;
  const auto& given = team.prepare([&] {
    const Task<T> task(args, id);
    Pair<T> at_label{};
    if (has_hard)
      at_label = {args.student.get<T>(id, task.label), args.teacher.get<T>(id, task.label)};
    return std::pair{task, at_label};
  });
  const Task<T>& task = given.first;
  const Pair<T>& at_label = given.second;
  team.await();
  const Survey<T> survey = survey_row(team, args, task);

  const T cooling = T(objective.inverse_temperature);
  const AddMass<T> add{cooling};
  using Masses = Pair<Mass<T>>;
  const auto weigh = [&](auto with_teacher) {
    return team.fold(Masses{}, [=](Masses total, auto tile, const T* z, const T* t) {
      return Masses{add.with(total.first, tile, z), with_teacher(total.second, tile, t)};
    });
  };
  const Masses masses = has_probs ? weigh([](auto... x) { return with_probs(x...); })
                                  : weigh([=](auto... x) { return add.with(x...); });
  const Pair<Softmax<T>>& sides = team.conclude(masses, Masses{}, add, [](auto, Masses all) {
    return Pair<Softmax<T>>{Softmax<T>(all.first), Softmax<T>(all.second)};
  });
  const Softmax<T>&q = sides.first, &p = sides.second;
  const bool two_temperatures = has_hard && cooling != 1;
  const T hard_sum = two_temperatures ? row_exp_sum(team, q.top) : q.sum;

  Pair<T> own{};
  with_terms(args, q, p, [&](auto term) { own = team.keep_slopes(term); });
  const Spreading<T>& spreading = team.conclude(own, Pair<T>{}, Add{}, [&](auto, Pair<T> total) {
    Hard<T> hard;
    const T log_sum = two_temperatures ? std::log(hard_sum) : q.log_sum;
    if (has_hard) hard = Hard<T>(objective, q.top, log_sum, at_label.first, survey);
    if (team.reports()) report(args, task, hard.loss, total.first + poison(args, q, p), survey);
    const T of_hard = task.factor * T(objective.hard_weight);
    const T of_slope = task.factor * T(objective.soft_weight) * cooling;
    return Spreading<T>{
        .of_q = (cooling == 1 ? of_hard * hard.of_q : 0) - of_slope * total.second,
        .of_slope = of_slope,
        .of_label = of_hard * hard.of_label,
        .extras{two_temperatures ? of_hard * hard.of_q / hard_sum : 0, q.top,
                has_hard ? of_hard * hard.uniform : 0, inverse_cap<T>(args.student)}};
  });
  if (!args.gradient) return;
  with_terms(args, q, p,
             [&](auto term) { write_dense(team, args, task, q, term, spreading, at_label); });
}

/// A skipped row is never read, so whatever it holds, its loss and gradient are exactly 0.
template <class T, int Width, class Group>
FUSEL_HD void skip_row(Group group, const RowLoss& args, RowId id, bool reports, Index first,
                       Index count) {
  if (reports) report(args, Task<T>(args, id), T{0}, T{0}, {});
  if (!args.gradient || args.gradient.of_chunk) return;
  Row<T, Width, Group>{0, count, group}.map(args.gradient[id].at(first), [] { return T{0}; });
}

}  // namespace fusel::kernels
