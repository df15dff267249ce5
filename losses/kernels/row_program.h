#pragma once
// The loss of one row and its gradient, written once for every device. A Team holds the row: z is
// the student's logit in a column and t the teacher's logit or probability. It offers
//
//   reduce(identity, combine, f)   combines f(z, t, column) over the row
//   write(to, f, extras)           stores extras(f(z, t), z) for every column
//   hide(ids, count)               makes z read as -inf in those columns from now on
//   patch(to, column, value)       stores one value over write()'s, if the column is this group's
//   lead(f)                        runs f(group) on a few threads, and gives its result to all
//   group(), reports()             the threads that share slots; whether this one speaks for all
//   await()                        waits for the row, which the team began to fetch when made
//
// A team may pad the row with columns where z is -inf and the teacher has no mass.

#include <fusel/losses/kernels/slots.h>

namespace fusel::kernels {

template <class T, class Team, class F>
FUSEL_HD T row_sum(Team& team, F f) {
  return team.reduce(T{0}, Add{}, [=](T z, T, int) { return f(z); });
}

template <class T, class Team>
FUSEL_HD T row_top(Team& team) {
  return team.reduce(-infinity<T>(), Larger{}, [](T z, T, int) { return z; });
}

template <class T, class Team>
FUSEL_HD Survey<T> survey_row(Team& team, const RowLoss& args, const Task<T>& task) {
  Survey<T> survey;
  if (args.objective.smoothing == 0 && !args.objective.metrics) return survey;
  const T label_logit = task.label < 0 ? 0 : args.student.get<T>(task.id, task.label);
  const T top = row_top<T>(team);
  if (args.objective.smoothing > 0) {
    const Pair<T> finite = team.reduce(Pair<T>{}, Add{}, [=](T z, T, int) {
      return z == -infinity<T>() ? Pair<T>{} : Pair<T>{1, z - top};
    });
    survey.finite_columns = finite.first;
    survey.mean_logit = top + finite.second / finite.first;
  }
  if (args.objective.metrics) {
    const Pair<T> sums = team.reduce(Pair<T>{}, Add{}, [=](T z, T, int) {
      const auto e = Prob<T>::from_log(z - top);
      return Pair<T>{e.value, e.times(e.log)};
    });
    survey.entropy = std::log(sums.first) - sums.second / sums.first;
    const T ahead = team.reduce(T{0}, Add{}, [=, label = task.label](T z, T, int column) {
      return T((column < label && z >= label_logit) || (column > label && z > label_logit));
    });
    survey.correct = task.label >= 0 && ahead == 0;
  }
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
  Bulk<T> bulk{row_top<T>(team), 0, 0};
  const T top = finite_or_zero(bulk.top);
  bulk.hard_sum = bulk.soft_sum = row_sum<T>(team, [=](T z) { return fast_exp(z - top, cooling); });
  if (two_temperatures) bulk.hard_sum = row_sum<T>(team, [=](T z) { return fast_exp(z - top); });

  const Solution<T> solution =
      team.lead([&](auto group) { return slots.solve(group, args, task, bulk, survey); });
  if (team.reports()) report(args, task, solution.hard_loss, solution.soft_loss, survey);
  if (!args.gradient) return;

  const Span to = args.gradient[task.id];
  const T of_exp = solution.of_soft + (two_temperatures ? 0 : solution.of_hard);
  const Extras<T> extras{two_temperatures ? solution.of_hard : 0, top, solution.uniform,
                         inverse_cap<T>(args.student)};
  team.write(to, [=](T z, T) { return of_exp * fast_exp(z - top, cooling); }, extras);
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
  const Pair<T> top = team.reduce(Pair<T>{-infinity<T>(), -infinity<T>()}, Larger{},
                                  [](T z, T t, int) { return Pair<T>{z, t}; });
  const auto exp_z = [=](T z) { return fast_exp(z - top.first, cooling); };
  const Pair<T> sums = has_probs
                           ? team.reduce(Pair<T>{}, Add{},
                                         [=](T z, T t, int) {
                                           return Pair<T>{exp_z(z), t < 0 ? not_a_number<T>() : t};
                                         })
                           : team.reduce(Pair<T>{}, Add{}, [=](T z, T t, int) {
                               return Pair<T>{exp_z(z), fast_exp(t - top.second, cooling)};
                             });
  const Pair<T> log_sums{std::log(sums.first), std::log(sums.second)};

  Hard<T> hard;
  Extras<T> extras{.top = top.first, .inverse_cap = inverse_cap<T>(args.student)};
  const T hard_factor = task.factor * T(objective.hard_weight);
  if (has_hard) {
    const T sum =
        cooling == 1 ? sums.first : row_sum<T>(team, [=](T z) { return fast_exp(z - top.first); });
    hard = Hard<T>(objective, top.first, std::log(sum), label_z, survey);
    extras.uniform = hard_factor * hard.uniform;
    if (cooling != 1) extras.of_exp = hard_factor * hard.of_q / sum;
  }

  const T unit = takes_any_mass(objective.divergence) ? 1 : 1 / sums.second;  // of Probs
  const auto finish = [&](auto divergence, auto p_of) {
    const auto q_of = [=](T z) {
      return Prob<T>::from_log((z - top.first) * cooling - log_sums.first);
    };
    const Pair<T> total = team.reduce(Pair<T>{}, Add{}, [=](T z, T t, int) {
      const Term<T> term = divergence(p_of(t), q_of(z));
      return Pair<T>{term.value, term.slope};
    });
    const T poison = 0 * (sums.first + sums.second + unit);  // a NaN anywhere in the row shows
    if (team.reports()) report(args, task, hard.loss, total.first + poison, survey);
    if (!args.gradient) return;

    const T of_slope = task.factor * T(objective.soft_weight) * cooling;
    const T of_q = (cooling == 1 ? hard_factor * hard.of_q : 0) - of_slope * total.second;
    const auto gradient = [=](T z, T t) {
      const Prob<T> q = q_of(z);
      return of_slope * divergence(p_of(t), q).slope + of_q * q.value;
    };
    const Span to = args.gradient[task.id];
    team.write(to, gradient, extras);
    if (!has_hard) return;
    team.group().sync();
    if (team.group().lane() != 0) return;
    const T at_label = extras(gradient(label_z, label_t) - hard_factor * hard.of_label, label_z);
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
