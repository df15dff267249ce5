#pragma once
// The loss of one row and its gradient, written once for every device. A Team holds the row: z is
// the student's logit in a column and t the teacher's logit or probability. It offers
//
//   gather(identity, combine, f)   folds total = f(total, tile, z, t) over the row's tiles
//   column(tile, k)                the column of a tile's k-th value
//   keep_slopes(f)                 sums the Terms f(z, t), and keeps their slopes if it can
//   write(to, slope, f, extras)    stores extras(f(z, slope(z, t)), z) for every column
//   hide(ids, count)               makes z read as -inf in those columns from now on
//   patch(to, column, value)       stores one value over write()'s, if the column is this group's
//   lead(f)                        runs f(group) on a few threads, and gives its result to all
//   group(), reports()             the threads that share slots; whether this one speaks for all
//   await()                        waits for the row, which the team began to fetch when made
//
// A team may pad the row with columns where z is -inf and the teacher has no mass.

#include <fusel/losses/kernels/mass.h>
#include <fusel/losses/kernels/slots.h>

namespace fusel::kernels {

/// Combines f(z, column) over the row.
template <class Team, class V, class Combine, class F>
FUSEL_HD V row_reduce(Team& team, V identity, Combine combine, F f) {
  return team.gather(identity, combine, [=](V total, auto tile, const auto* z, const auto*) {
    const auto term = [=](int k) { return f(z[k], Team::column(tile, k)); };
    return combine(total, tile.fold(identity, combine, term));
  });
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
  team.group().sync();  // before anything is hidden
  return survey;
}

/// Labels, a top-k teacher, or both.
template <class T, class Team>
FUSEL_HD void sparse_row(Team& team, const RowLoss& args, const Task<T>& task, Slots<T> slots) {
  slots.load(team.group(), args, task,
             [&](int i) { return args.student.get<T>(task.id, slots.id[i]); });
  team.await();
  const Survey<T> survey = survey_row(team, args, task);
  team.hide(slots.id, slots.k + 1);

  const T cooling = slots.k > 0 ? T(args.objective.inverse_temperature) : 1;
  const bool two_temperatures = cooling != 1 && args.objective.hard_weight != 0;
  const AddMass<T> add{cooling};
  const Mass<T> mass = team.gather(
      Mass<T>{}, add,
      [=](Mass<T> total, auto tile, const T* z, const T*) { return add.with(total, tile, z); });
  const T top = finite_or_zero(mass.top);
  const Bulk<T> bulk{mass.top, mass.sum, two_temperatures ? row_exp_sum(team, top) : mass.sum};

  const Solution<T> solution =
      team.lead([&](auto group) { return slots.solve(group, args, task, bulk, survey); });
  if (team.reports()) report(args, task, solution.hard_loss, solution.soft_loss, survey);
  if (!args.gradient) return;

  const Span to = args.gradient[task.id];
  const T of_exp = solution.of_soft + (two_temperatures ? 0 : solution.of_hard);
  const Extras<T> extras{two_temperatures ? solution.of_hard : 0, top, solution.uniform,
                         inverse_cap<T>(args.student)};
  team.write(
      to, [](T, T) { return T{0}; }, [=](T z, T) { return of_exp * fast_exp(z - top, cooling); },
      extras);
  team.group().sync();
  slots.each(team.group(), slots.k + 1, [&](int i) {
    const T gradient = extras.through_cap(slots.gradient[i], slots.logit[i]);
    const bool own = team.patch(to, slots.id[i], gradient);
    if (own && args.label_gradient && slots.id[i] == task.label) {
      args.label_gradient.set(task.id.batch, gradient);
    }
  });
}

/// A teacher with a value for every column, and perhaps labels.
template <class T, class Team>
FUSEL_HD void dense_row(Team& team, const RowLoss& args, const Task<T>& task) {
  const Objective& objective = args.objective;
  const bool has_hard = objective.hard_weight != 0, has_probs = args.target == Target::probs;
  const T label_z = has_hard ? args.student.get<T>(task.id, task.label) : 0;
  const T label_t = has_hard ? args.teacher.get<T>(task.id, task.label) : 0;
  team.await();
  const Survey<T> survey = survey_row(team, args, task);

  const T cooling = T(objective.inverse_temperature);
  const AddMass<T> add{cooling};
  using Masses = Pair<Mass<T>>;
  const Masses masses =
      team.gather(Masses{}, add, [=](Masses total, auto tile, const T* z, const T* t) {
        total.first = add.with(total.first, tile, z);
        total.second =
            has_probs ? with_probs(total.second, tile, t) : add.with(total.second, tile, t);
        return total;
      });
  const Pair<T> top{masses.first.top, masses.second.top}, sums{masses.first.sum, masses.second.sum};
  const Pair<T> log_sums{std::log(sums.first), std::log(sums.second)};

  Hard<T> hard;
  Extras<T> extras{.top = top.first, .inverse_cap = inverse_cap<T>(args.student)};
  const T hard_factor = task.factor * T(objective.hard_weight);
  if (has_hard) {
    const T sum = cooling == 1 ? sums.first : row_exp_sum(team, top.first);
    hard = Hard<T>(objective, top.first, std::log(sum), label_z, survey);
    extras.uniform = hard_factor * hard.uniform;
    if (cooling != 1) extras.of_exp = hard_factor * hard.of_q / sum;
  }

  const T unit = takes_any_mass(objective.divergence) ? 1 : 1 / sums.second;  // of Probs
  // A NaN anywhere in the row shows, and so does a side with no finite logit.
  const T poison = 0 * (log_sums.first + (has_probs ? sums.second + unit : log_sums.second));
  const auto finish = [&](auto divergence, auto p_of) {
    const auto q_of = [=](T z) {
      return Prob<T>::from_log((z - top.first) * cooling - log_sums.first);
    };
    const auto term = [=](T z, T t) { return divergence(p_of(t), q_of(z)); };
    const Pair<T> total = team.keep_slopes(term);
    if (team.reports()) report(args, task, hard.loss, total.first + poison, survey);
    if (!args.gradient) return;

    const T of_slope = task.factor * T(objective.soft_weight) * cooling;
    const T of_q = (cooling == 1 ? hard_factor * hard.of_q : 0) - of_slope * total.second;
    const auto slope = [=](T z, T t) { return term(z, t).slope; };
    const auto gradient = [=](T z, T slope) { return of_slope * slope + of_q * q_of(z).value; };
    const Span to = args.gradient[task.id];
    team.write(to, slope, gradient, extras);
    if (!has_hard) return;
    team.group().sync();
    if (team.group().lane() != 0) return;
    const T spread = gradient(label_z, slope(label_z, label_t));
    const T at_label = extras(spread - hard_factor * hard.of_label, label_z);
    if (team.patch(to, task.label, at_label) && args.label_gradient) {
      args.label_gradient.set(task.id.batch, at_label);
    }
  };

  with_divergence<T>(objective.divergence, objective.beta, [&](auto divergence) {
    if (has_probs) {
      finish(divergence, [=](T t) { return Prob<T>::from_value(t * unit); });
    } else {
      finish(divergence,
             [=](T t) { return Prob<T>::from_log((t - top.second) * cooling - log_sums.second); });
    }
  });
}

/// A skipped row is never read, so whatever it holds, its loss and gradient are exactly 0.
template <int Width, class T, class Group>
FUSEL_HD void skip_row(Group group, const RowLoss& args, const Task<T>& task, bool reports,
                       Index first, Index count) {
  if (reports) report(args, task, T{0}, T{0}, {});
  if (!args.gradient || args.gradient.of_chunk) return;
  Row<T, Width, Group>{0, count, group}.map(args.gradient[task.id].at(first), [] { return T{0}; });
}

}  // namespace fusel::kernels
