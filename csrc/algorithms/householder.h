// Householder reflectors and the QR factorization (Golub and Van Loan, Matrix Computations,
// sections 5.1 and 5.2), with LAPACK's conventions: H = I - tau v v^H with v[0] = 1, and
// H^H x = beta e_1 with beta real and opposite in sign to Re x[0].
#pragma once

#include "algorithms/blocked.h"
#include "core/vector.h"

namespace tle {

// The scalars of the reflector for x = (head, tail). It is exactly the identity when x is already
// a real multiple of e_1.
template <class T>
struct Reflector {
  using R = Real<T>;
  T tau;
  R beta;

  // `tail_peak` is the tail's largest peak, and tail_norm2(s) its squared norm after scaling by s.
  template <class Norm>
  TLE_FN Reflector(T head, R tail_peak, Norm tail_norm2) {
    auto identity = tail_peak == R(0);
    if constexpr (is_complex<T>) identity = identity && head.im == R(0);
    const Scale<R> scale(max(peak(head), tail_peak));
    const T alpha = select(identity, one<T>(), head * scale.down);
    const R minus_beta = flip_sign(sqrt(abs2(alpha) + tail_norm2(scale.down)), real(alpha));
    const T lead = alpha + minus_beta;
    tau = select(identity, zero<T>(), lead / minus_beta);
    beta = select(identity, real(head), -minus_beta * scale.up);
    down_ = scale.down;
    if constexpr (is_complex<T>) {
      inverse_lead_ = conj(lead) / abs2(lead);
    } else {
      inverse_lead_ = R(1) / lead;
    }
  }

  // The component of v that stands for this component of the tail.
  TLE_OP T component(T x) const { return x * down_ * inverse_lead_; }

 private:
  R down_;
  T inverse_lead_;
};

// Overwrites x with (beta, v[1], v[2], ...) and sets tau.
template <class Team, class T>
TLE_FN void make_reflector(Team team, Vector<T> x, T& tau) {
  using R = Real<T>;
  R tail_peak = 0;
  TLE_UNROLL for (int i = 1; i < x.size; ++i) tail_peak = max(tail_peak, peak(x[i]));
  const Reflector<T> h(x[0], tail_peak, [&](R scale) {
    R sum = 0;
    TLE_UNROLL for (int i = 1; i < x.size; ++i) sum = sum + abs2(x[i] * scale);
    return sum;
  });
  team.sync();
  TLE_UNROLL for (int i : team.share(1, x.size)) x[i] = h.component(x[i]);
  if (team.leader()) x[0] = T(h.beta), tau = h.tau;
  team.sync();
}

// Makes the reflector that clears a's first column, and applies it to the other columns.
template <class Team, class T>
TLE_FN void clear_first_column(Team team, Matrix<T> a, T& tau) {
  if (!is_complex<T> && a.rows == 1) {
    if (team.leader()) tau = zero<T>();
    team.sync();
    return;
  }
  make_reflector(team, a.col(0), tau);
  reflect(team, a.col(0), conj(tau), a.from(0, 1));
}

// For a pack of large matrices, a few columns at a time take every reflector while they are cached.
inline constexpr int kReflectedColumns = 4, kLeastReflectedInBlocks = 36 * 36;  // entries

template <class T>
__attribute__((noinline)) void qr_factor_in_blocks(Matrix<T> a, Vector<T> tau) {
  for (int j = 0; j < a.cols; j += kReflectedColumns) {
    const int end = j + kReflectedColumns < a.cols ? j + kReflectedColumns : a.cols;
    for (int k = 0; k < end && k < tau.size; ++k) {
      if (k < j) {
        reflect(Solo(), a.col(k).from(k), conj(tau[k]), a.first_cols(end).from(k, j));
      } else {
        clear_first_column(Solo(), a.first_cols(end).from(k, k), tau[k]);
      }
    }
  }
}

template <class T>
__attribute__((noinline)) void form_q_in_blocks(Matrix<T> stored, Vector<T> tau, int shift,
                                                Matrix<T> q) {
  for (int j = 0; j < q.cols; j += kReflectedColumns) {
    const int end = j + kReflectedColumns < q.cols ? j + kReflectedColumns : q.cols;
    for (int first = (tau.size < end ? tau.size : end) - 1; first >= shift; --first) {
      if (!is_complex<T> && first == q.rows - 1) continue;
      reflect(Solo(), stored.col(first - shift).from(first), tau[first - shift],
              q.first_cols(end).from(first, j));
    }
  }
}

// Overwrites a with R on and above the diagonal, and with the reflectors below it.
template <class Team, class T>
TLE_FN void qr_factor(Team team, Matrix<T> a, Vector<T> tau) {
  if constexpr (is_packed<T>) {
    if (a.rows * a.cols >= kLeastReflectedInBlocks) return qr_factor_in_blocks(a, tau);
  }
  TLE_UNROLL for (int k = 0; k < tau.size; ++k) clear_first_column(team, a.from(k, k), tau[k]);
}

// q <- the leading columns of H_0 H_1 ..., where column k of `stored` holds H_k from row k + shift.
template <class Team, class T>
TLE_FN void form_q(Team team, Matrix<T> stored, Vector<T> tau, int shift, Matrix<T> q) {
  set_identity(team, q);
  if constexpr (is_packed<T>) {
    if (q.rows * q.cols >= kLeastReflectedInBlocks) return form_q_in_blocks(stored, tau, shift, q);
  }
  TLE_UNROLL for (int k = tau.size - 1 - shift; k >= 0; --k) {
    const int first = k + shift;
    if (!is_complex<T> && first == q.rows - 1) continue;  // a real reflector of length 1 is I
    reflect(team, stored.col(k).from(first), tau[k], q.from(first, first));
  }
}

}  // namespace tle
