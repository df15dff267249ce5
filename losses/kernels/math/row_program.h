#pragma once
// The loss of one row and its gradient, written once for every device. In a column, z is the
// student's logit and t the teacher's logit or probability.
//
// A Team is the threads that hold the row: one on the CPU, and a block or a cluster on a GPU.
//
//   await()                     waits for the row, whose copy has been started already
//   prepare(f)                  runs f() on a few threads; all may read the result after await()
//   fold(total, f)              is one pass: total = f(total, tile, z, t) over this thread's tiles
//   column(tile, k)             gives the column of a tile's k-th value
//   keep_slopes(f)              is a pass that sums the Terms f(z, t), and keeps slopes if it can
//   all_reduce(own, identity, combine, f, for_report = false)
//                               combines all threads' `own`, and gives f(group, total) to all; one
//                               that is only for the report comes last, and others need not wait
//   take(slots)                 has them summarized, and leaves -inf in their columns
//   write(term, kept, f, correct)
//                               is the last pass: it stores correct(f(z, term(z, t).slope), z);
//                               unless slopes were `kept`, it gives the sum of this thread's Terms'
//                               values
//   patch(column, value)        stores one value over write()'s, if owns(column)
//   group(), reports()          give the threads that share slots, and the one that speaks for all
//
// A team may pad the row with columns where z is -inf and the teacher has no mass.

#include <fusel/losses/kernels/math/sparse_terms.h>

namespace fusel::kernels {

template <class T, class Team>
FUSEL_HD T row_exp_sum(Team& team, T max) {
  return row_reduce(team, T{0}, Add{}, [=](T z, T, int) { return fast_exp(z - max); });
}

/// Probabilities are summed as a state whose maximum is 0. A negative one counts as NaN.
template <class T, class Tile>
FUSEL_HD SoftmaxState<T> with_probs(SoftmaxState<T> state, Tile tile, const T* p) {
  const auto checked = [=](int k) { return p[k] < 0 ? not_a_number<T>() : p[k]; };
  return {0, state.sum_exp + tile.fold(T{0}, Add{}, checked)};
}

/// The temperature of a sparse row's gradient outside its slots. A hard term at another one is
/// among the corrections.
template <class T>
FUSEL_HD T sparse_inv_temperature(const RowLoss& args) {
  return args.top_k.k > 0 ? T(args.objective.inv_temperature) : 1;
}

template <class T>
struct SparseSolution {
  SparseHard<T> hard;
  SparseSoft<T> soft;
  GradCoefficients<T> coefs{};  // for the columns outside the slots
};

/// Reports the loss of a row whose slots are summarized, and whose other columns are summed.
template <class T, class Team, class Group>
FUSEL_HD SparseSolution<T> solve_sparse_row(const Team& team, Group group, const RowLoss& args,
                                            const RowContext<T>& context, Slots<T> slots,
                                            RestOfRow<T> rest, RowStats<T> stats) {
  if (args.objective.metrics) stats.teacher_argmax = slots.likeliest(group);
  const SparseHard<T> hard(args.objective, context.factor, *slots.sums, rest, stats);
  const SparseSoft<T> soft(group, args.objective, context.factor, slots, rest);
  if (team.reports()) report(args, context, hard.loss, soft.loss, stats);
  const bool tempered = sparse_inv_temperature<T>(args) != 1;
  return {hard,
          soft,
          {.coef_q = soft.share_of_tail(rest.max) + (tempered ? 0 : hard.coef_rest),
           .corrections{tempered ? hard.coef_rest : 0, finite_or_zero(rest.max), hard.uniform,
                        inverse_cap<T>(args.student)}}};
}

template <class T, class Team>
FUSEL_HD void write_sparse_gradient(Team& team, const RowLoss& args, const RowContext<T>& context,
                                    Slots<T> slots, const SparseSolution<T>& solution) {
  const GradCorrections<T>& corrections = solution.coefs.corrections;
  const T coef_exp = solution.coefs.coef_q, max = corrections.max;
  const T inv_temperature = sparse_inv_temperature<T>(args);
  team.write([](T, T) { return Term<T>{}; }, true,
             [=](T z, T) { return coef_exp * fast_exp(z - max, inv_temperature); }, corrections);
  team.group().sync();
  slots.each(team.group(), slots.k + 1, [&](int i) {
    if (!team.owns(slots.id[i])) return;
    const T z = slots.logit[i];
    const bool is_label = slots.id[i] == context.label;
    const T soft = i < slots.k ? solution.soft.slot_gradient(z, slots.slope(i))
                               : solution.soft.share_of_tail(z);
    const T gradient = corrections.through_cap(solution.hard.slot_gradient(z, is_label) + soft, z);
    team.patch(slots.id[i], gradient);
    if (args.label_gradient && is_label) args.label_gradient.set(context.id.batch, gradient);
  });
}

/// A row whose targets are a label, a top k, or both. It takes two passes:
///
///   1. With the slots masked out, find the softmax state of the rest. That gives the loss, and one
///      coefficient for the rest.
///   2. Write coef · exp((z - max) / T) to every column, and patch the slots.
///
/// A hard term beside a soft one at T ≠ 1 needs one more sum, and so one more pass.
template <class T, class Team>
FUSEL_HD void sparse_row(Team& team, const RowLoss& args, RowId id, Slots<T> slots) {
  const RowContext<T>& context = team.prepare([&] { return RowContext<T>(args, id); });
  team.await();
  const RowStats<T> stats = row_stats<T, false>(team, args.objective);
  team.take(slots);

  const MergeStates<T> merge{sparse_inv_temperature<T>(args)};
  const bool two_temperatures = merge.inv_temperature != 1 && args.objective.hard_weight != 0;
  const SoftmaxState<T> own =
      team.fold(SoftmaxState<T>{}, [=](SoftmaxState<T> total, auto tile, const T* z, const T*) {
        return merge.with(total, tile, z);
      });
  T hard_sum = 0;
  if (two_temperatures) {
    const T max =
        team.all_reduce(own.max, -infinity<T>(), Larger{}, [](auto, T all) { return all; });
    hard_sum = row_exp_sum(team, finite_or_zero(max));
  }

  const SparseSolution<T>& solution =
      team.all_reduce(own, SoftmaxState<T>{}, merge, [&](auto group, SoftmaxState<T> state) {
        const RestOfRow<T> rest{state.max, state.sum_exp,
                                two_temperatures ? hard_sum : state.sum_exp};
        return solve_sparse_row(team, group, args, context, slots, rest, stats);
      });
  if (args.gradient) write_sparse_gradient(team, args, context, slots, solution);
}

/// One side's distribution at the soft temperature: log prob = (z - max) / T - log_sum.
template <class T>
struct Softmax {
  T max, sum, log_sum;

  FUSEL_HD explicit Softmax(SoftmaxState<T> state)
      : max(state.max), sum(state.sum_exp), log_sum(std::log(sum)) {}
  FUSEL_HD Prob<T> at(T z, T inv_temperature) const {
    return Prob<T>::from_log((z - max) * inv_temperature - log_sum);
  }
};

/// Calls f with the function from a column's z and t to its Term, and the divergence's traits.
template <class T, class F>
FUSEL_HD void with_terms(const RowLoss& args, Softmax<T> q, Softmax<T> p, F f) {
  const Objective& objective = args.objective;
  const T inv_temperature = T(objective.inv_temperature);
  with_divergence<T>(objective.divergence, objective.beta, [&](auto divergence) {
    const T unit = objective.takes_any_mass ? 1 : 1 / p.sum;
    const auto of_probs = [=](T z, T t) {
      return divergence(Prob<T>::from_value(t * unit), q.at(z, inv_temperature));
    };
    const auto of_logits = [=](T z, T t) {
      return divergence(p.at(t, inv_temperature), q.at(z, inv_temperature));
    };
    args.target == Target::probs ? f(of_probs, divergence.traits())
                                 : f(of_logits, divergence.traits());
  });
}

/// Gives NaN if there is one anywhere in the row or a side has no distribution, and otherwise 0.
/// The terms alone would hide a NaN in a column where the other side has no mass.
template <class T>
FUSEL_HD T nan_if_any(const RowLoss& args, Softmax<T> q, Softmax<T> p) {
  const bool as_given = args.target == Target::probs && args.objective.takes_any_mass;
  return 0 * (q.log_sum + (as_given ? p.sum : p.log_sum + 1 / p.sum));
}

/// What is known of a full row before its terms are summed.
template <class T>
struct FullRow {
  Softmax<T> q, p;
  T hard_sum;  // This is the student's Σ exp(z - max) at T = 1.
  Pair<T> at_label;
  RowStats<T> stats;

  FUSEL_HD Hard<T> hard(const Objective& objective) const {
    if (objective.hard_weight == 0) return {};
    return {objective, q.max, std::log(hard_sum), at_label.first, stats};
  }

  FUSEL_HD void report_loss(const RowLoss& args, const RowContext<T>& context,
                            T sum_of_terms) const {
    report(args, context, hard(args.objective).loss, sum_of_terms + nan_if_any(args, q, p), stats);
  }

  FUSEL_HD GradCoefficients<T> coefficients(const RowLoss& args, const RowContext<T>& context,
                                            T sum_of_slopes) const {
    const Objective& objective = args.objective;
    const Hard<T> own = hard(objective);
    const T coef_hard = context.factor * T(objective.hard_weight);
    const T coef_slope = context.factor * T(objective.soft_weight) * T(objective.inv_temperature);
    const bool tempered = T(objective.inv_temperature) != 1;
    return {.coef_q = (tempered ? 0 : coef_hard * own.coef_q) - coef_slope * sum_of_slopes,
            .coef_slope = coef_slope,
            .coef_label = coef_hard * own.coef_label,
            .corrections{tempered ? coef_hard * own.coef_q / hard_sum : 0, q.max,
                         coef_hard * own.uniform, inverse_cap<T>(args.student)}};
  }
};

/// The last pass of a full row, which gives what the team's write() does. The label's entry is
/// patched afterwards, which spares every other column a comparison.
template <class T, class Team, class F>
FUSEL_HD T write_full_gradient(Team& team, const RowLoss& args, const RowContext<T>& context,
                               Softmax<T> q, F term, bool kept, const GradCoefficients<T>& coefs,
                               const Pair<T>& at_label) {
  const T inv_temperature = T(args.objective.inv_temperature);
  const T coef_slope = coefs.coef_slope, coef_q = coefs.coef_q;
  const auto gradient = [=](T z, T slope) {
    return coef_slope * slope + coef_q * q.at(z, inv_temperature).value;
  };
  const T total = team.write(term, kept, gradient, coefs.corrections);
  if (args.objective.hard_weight == 0 || !team.owns(context.label)) return total;
  team.group().sync();
  if (team.group().lane() != 0) return total;
  const auto [z, t] = at_label;
  const T entry = coefs.corrections(gradient(z, term(z, t).slope) - coefs.coef_label, z);
  team.patch(context.label, entry);
  if (args.label_gradient) args.label_gradient.set(context.id.batch, entry);
  return total;
}

/// A row whose teacher has a value for every column, perhaps with a label. It takes three passes:
///
///   1. Find both sides' softmax states, which give p and q.
///   2. Sum the divergence's terms and its slopes s.
///   3. Write soft_weight / T · (s - q · Σ s) + hard_weight · (the gradient of Hard).
///
/// If s = -p, then Σ s is known from the first pass, and the other two are one.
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
  const RowStats<T> stats = row_stats<T, true>(team, objective);

  const T inv_temperature = T(objective.inv_temperature);
  const MergeStates<T> merge{inv_temperature};
  using States = Pair<SoftmaxState<T>>;
  const auto sum_states = [&](auto with_teacher) {
    return team.fold(States{}, [=](States total, auto tile, const T* z, const T* t) {
      return States{merge.with(total.first, tile, z), with_teacher(total.second, tile, t)};
    });
  };
  const States states = has_probs ? sum_states([](auto... x) { return with_probs(x...); })
                                  : sum_states([=](auto... x) { return merge.with(x...); });
  const Pair<Softmax<T>>& sides = team.all_reduce(states, States{}, merge, [](auto, States all) {
    return Pair<Softmax<T>>{Softmax<T>(all.first), Softmax<T>(all.second)};
  });
  const Softmax<T>&q = sides.first, &p = sides.second;
  const bool two_temperatures = has_hard && inv_temperature != 1;
  const T hard_sum = two_temperatures ? row_exp_sum(team, q.max) : q.sum;

  const auto row = [&] { return FullRow<T>{q, p, hard_sum, at_label, stats}; };
  Pair<T> own{};
  bool needs_slopes = false;
  with_terms(args, q, p, [&](auto term, DivergenceTraits traits) {
    if (traits.slope_is_minus_p && args.gradient) {
      const auto known = row().coefficients(args, context, has_probs ? -p.sum : -1);
      own.first = write_full_gradient(team, args, context, q, term, false, known, at_label);
    } else {
      own = team.keep_slopes(term);
      needs_slopes = static_cast<bool>(args.gradient);
    }
  });
  const auto finish = [&](auto, Pair<T> total) {
    if (team.reports()) row().report_loss(args, context, total.first);
    return row().coefficients(args, context, total.second);
  };
  const GradCoefficients<T>& coefs = team.all_reduce(own, Pair<T>{}, Add{}, finish, !needs_slopes);
  if (!needs_slopes) return;
  with_terms(args, q, p, [&](auto term, DivergenceTraits traits) {
    if (!traits.slope_is_minus_p)
      write_full_gradient(team, args, context, q, term, true, coefs, at_label);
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
