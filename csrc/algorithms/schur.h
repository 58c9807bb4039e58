// The Schur form by Hessenberg reduction and the implicit QR iteration (Golub and Van Loan, Matrix
// Computations, sections 7.4 and 7.5): Francis's double shift for a real matrix, which leaves
// 2x2 blocks on the diagonal, and a single shift for a complex one.
#pragma once

#include "algorithms/householder.h"
#include "algorithms/prepare.h"
#include "algorithms/rotation.h"
#include "algorithms/window.h"

namespace tle {

// The eigenvalues of [[a, b], [c, d]]. `first` has the eigenvector (z, c). `second` is the one
// closer to d or, for a real block with a conjugate pair, the one below the real axis.
template <class R>
struct BlockEigenvalues {
  Complex<R> first, second, z;

  template <class T>
  TLE_FN BlockEigenvalues(T a, T b, T c, T d) {
    const T half_gap = (a - d) * R(0.5);
    const Scale<R> scale(max(peak(half_gap), max(peak(b), peak(c))));
    const T p = half_gap * scale.down, bc = (b * scale.down) * (c * scale.down);
    const T discriminant = p * p + bc;
    if constexpr (is_complex<T>) {
      const R larger = sqrt((modulus(discriminant) + abs(discriminant.re)) * R(0.5));
      const R smaller = discriminant.im / nonzero(R(2) * larger);
      const T root = select(discriminant.re < R(0), T(smaller, larger), T(larger, smaller));
      const T sum = p + root * times_sign(R(1), real(conj(p) * root));
      const T correction = bc / Divisor<T>(nonzero(sum)) * scale.up;
      first = a + correction, second = d - correction, z = sum * scale.up;
    } else {
      using C = Complex<R>;
      const auto pair = discriminant < R(0);
      const R root = sqrt(abs(discriminant)), sum = p + times_sign(root, p);
      const R correction = bc / nonzero(sum) * scale.up;
      first = select(pair, C((a + d) * R(0.5), root * scale.up), C(a + correction));
      second = select(pair, conj(first), C(d - correction));
      z = select(pair, C(p, root), C(sum)) * scale.up;
    }
  }
};

// The unitary G that takes N numbers to (head, 0, ...), and is exactly the identity if they already
// have that form. from_left applies G to a column, and from_right applies G^H to a row.
// For real numbers it is a reflector.
template <class R, int N>
struct Eliminator {
  R head, tau, v[N];

  TLE_OP explicit Eliminator(const R (&x)[N]) {
    // Adding zero clears the sign of a zero, which depends on the neighbouring lanes.
    const Reflector<R> h(x[0] + R(0), max(abs(x[1]), abs(x[N - 1])), [&](R scale) {
      return N == 2 ? abs2(x[1] * scale) : abs2(x[1] * scale) + abs2(x[N - 1] * scale);
    });
    head = h.beta, tau = h.tau;
    TLE_UNROLL for (int r = 1; r < N; ++r) v[r] = h.component(x[r]);
  }

  TLE_OP void from_left(Vector<R> x) const {
    R sum = x[0];
    TLE_UNROLL for (int r = 1; r < N; ++r) sum = sum + v[r] * x[r];
    sum = sum * tau;
    x[0] = x[0] - sum;
    TLE_UNROLL for (int r = 1; r < N; ++r) x[r] = x[r] - v[r] * sum;
  }
  TLE_OP void from_right(Vector<R> x) const { from_left(x); }
};

// For complex numbers it is a rotation with a real cosine. A reflector would turn the phase of a
// whole row even where there is next to nothing to eliminate, and its rounding would add up.
template <class R>
struct Eliminator<Complex<R>, 2> {
  using C = Complex<R>;
  C head, s;
  R c;

  TLE_OP explicit Eliminator(const C (&x)[2]) {
    const auto identity = is_zero(x[1]);
    const Scale<R> scale(max(peak(x[0]), peak(x[1])));
    const C direction = nonzero(x[0] * Scale<R>(peak(x[0])).down);
    const C phase = direction / sqrt(abs2(direction));
    // A unitary matrix has its lengths at a power of two, where the spacing of numbers changes. The
    // odd factor moves them off it, which lowers the worst residual on cyclic matrices by a third.
    const R down = scale.down * R(1.25);
    const C f = select(identity, one<C>(), x[0] * down), g = x[1] * down;
    const R length = sqrt(abs2(f) + abs2(g));
    c = sqrt(abs2(f)) / length;
    s = phase * conj(g) / length;
    head = select(identity, x[0], phase * (length / down));
  }

  TLE_OP void from_left(Vector<C> x) const { rotate(x[0], x[1], c, s); }
  TLE_OP void from_right(Vector<C> x) const { rotate(x[0], x[1], c, conj(s)); }
};

// Drops the least subdiagonal entry of a window that makes no progress, if it is rounding beside
// the window's largest entry.
template <class Team, class T>
TLE_RARE void split_stalled(Team team, Matrix<T> h, Window<Real<T>> window) {
  using R = Real<T>;
  R largest = 0, least = Limits<R>::max;
  TLE_UNROLL for (int i = 0; i < h.rows; ++i) {
    TLE_UNROLL for (int j = i > 0 ? i - 1 : 0; j < h.cols; ++j) {
      const auto inside = window.lo <= R(j < i ? j : i) && R(j < i ? i : j) <= window.hi;
      largest = select(inside, max(largest, abs1(h(i, j))), largest);
      if (j < i) least = select(inside, min(least, abs1(h(i, j))), least);
    }
  }
  team.sync();
  const R negligible = min(least, R(2 * Limits<R>::ulp) * largest);
  TLE_UNROLL for (int k : team.share(1, h.rows)) {
    const auto dropped = window.rotates(k - 1) && abs1(h(k, k - 1)) <= negligible;
    h(k, k - 1) = select(dropped, zero<T>(), h(k, k - 1));
  }
  team.sync();
}

template <class T>
struct Schur {
  using R = Real<T>;
  static constexpr int kBulge = is_complex<T> ? 2 : 3;  // rows that one step mixes
  // Sweeps without a deflation after which the shift is disturbed (cyclic matrices need that), and
  // after which entries are dropped that are small beside their block.
  static constexpr int kExceptionalEvery = 10, kPatience = 15;

  Workspace<R>& memory;
  int n;
  Matrix<T> h{memory, n, n}, z{memory, n, n};
  Vector<T> tau{memory, n};

  constexpr Schur(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // h <- z^H h z in Schur form, for h of moderate norm (prepare.h); z is set only if vectors are
  // wanted. Returns the lanes that did not converge.
  template <class Team>
  TLE_FN Mask<R> solve(Team team, bool vectors, Effort effort = Effort::kFull) const {
    reduce(team, vectors);
    R stalled = 0, until_exceptional = kExceptionalEvery, previous_hi = n;
    for (int sweep = 0;; ++sweep) {
      deflate(team);
      const Window<R> window(n, kBulge - 1, [&](int k) { return !is_zero(h(k + 1, k)); });
      if (window.last == 0 || sweep == allowed(effort, 30 * (n < 10 ? 10 : n))) {
        return window.open();
      }

      const auto stuck = window.open() && window.hi == previous_hi;
      stalled = select(stuck, stalled + 1, R(0));
      until_exceptional = select(stuck && until_exceptional > R(0), until_exceptional - 1,
                                 R(kExceptionalEvery - 1));
      previous_hi = window.hi;
      chase(team, window, until_exceptional == R(0), vectors);
      // In a long graded matrix the shift is lost at the top, and many sweeps pass before the first
      // deflation. Its small entries are no rounding.
      if (const auto late = stalled > R(kPatience); sweep > 4 * (n - 4) && any(late)) {
        split_stalled(team, h, window.only(late));
      }
    }
  }

  template <class Team>
  TLE_FN void reduce(Team team, bool vectors) const {
    TLE_UNROLL for (int k = 0; k + kBulge - 1 < n; ++k) {
      clear_first_column(team, h.from(k + 1, k), tau[k]);
      reflect<true>(team, h.col(k).from(k + 1), tau[k], h.from(0, k + 1).transposed());
    }
    if (vectors) form_q(team, h, tau, 1, z);
    assign(team, h, [&](int i, int j) { return i > j + 1 ? zero<T>() : h(i, j); });
  }

  // A subdiagonal entry is dropped if it is small beside the diagonal, and also moves neither
  // eigenvalue of its 2x2 block by more than an ulp of itself (Ahues and Tisseur, "A new deflation
  // criterion for the QR algorithm", 1997).
  template <class Team>
  TLE_FN void deflate(Team team) const {
    const R ulp = Limits<R>::ulp;
    TLE_UNROLL for (int k : team.share(1, n)) {
      const R upper = abs1(h(k - 1, k - 1)), lower = abs1(h(k, k)), below = abs1(h(k, k - 1));
      const R error = ulp * min(upper, lower), gap = abs1(h(k - 1, k - 1) - h(k, k));
      const auto negligible =
          below <= ulp * (upper + lower) && below * abs1(h(k - 1, k)) <= error * (gap + error);
      h(k, k - 1) = select(negligible || below <= R(Limits<R>::root_min), zero<T>(), h(k, k - 1));
    }
    team.sync();
  }

  // The shift of a sweep; for a real matrix its conjugate is the second shift.
  TLE_FN Complex<R> shift(const Window<R>& window, Mask<R> exceptional) const {
    T a = zero<T>(), b = a, c = a, d = a, above = a;
    TLE_UNROLL for (int k = 1; k < n; ++k) {
      const auto at_end = window.hi == R(k);
      a = select(at_end, h(k - 1, k - 1), a), b = select(at_end, h(k - 1, k), b);
      c = select(at_end, h(k, k - 1), c), d = select(at_end, h(k, k), d);
      if (k > 1) above = select(at_end, h(k - 1, k - 2), above);
    }
    // Wilkinson's ad hoc shift: as far from the corner as the last subdiagonals are large.
    const Complex<R> disturbed = Complex<R>(R(0.75), R(0.6614)) * (abs1(c) + abs1(above)) + d;
    return select(exceptional, disturbed, BlockEigenvalues<R>(a, b, c, d).second);
  }

  // The direction of the first column of H - mu I, or of (H - mu I)(H - conj(mu) I).
  TLE_FN void first_column(const Window<R>& window, Complex<R> mu, T (&x)[kBulge]) const {
    T a = zero<T>(), b = a, c = a, d = a, below = a;
    TLE_UNROLL for (int k = 0; k + kBulge <= n; ++k) {
      const auto starts = window.lo == R(k);
      a = select(starts, h(k, k), a), c = select(starts, h(k + 1, k), c);
      if constexpr (!is_complex<T>) {
        b = select(starts, h(k, k + 1), b), d = select(starts, h(k + 1, k + 1), d);
        below = select(starts, h(k + 2, k + 1), below);
      }
    }
    if constexpr (is_complex<T>) {
      x[0] = a - mu, x[1] = c;
    } else {
      const R gap = a - mu.re, down = Scale<R>(abs(gap) + abs(mu.im) + abs(c)).down;
      x[0] = gap * (gap * down) + mu.im * (mu.im * down) + b * (c * down);
      x[1] = (gap + (d - mu.re)) * (c * down);
      x[2] = below * (c * down);
    }
  }

  template <class Team>
  TLE_FN void chase(Team team, const Window<R>& window, Mask<R> exceptional, bool vectors) const {
    T start[kBulge];
    first_column(window, shift(window, exceptional), start);
    TLE_UNROLL for (int k = 0; k + 1 < n; ++k) {
      if (k < window.first || k >= window.last) continue;
      if (kBulge == 3 && k + 2 == n) {
        step<2>(team, window, start, k, vectors);
      } else {
        step<kBulge>(team, window, start, k, vectors);
      }
    }
  }

  // Starts the bulge at row k, or moves it there from row k - 1, by mixing N rows.
  template <int N, class Team>
  TLE_FN void step(Team team, const Window<R>& window, const T* start, int k, bool vectors) const {
    const auto starts = window.starts_at(k), moves = window.rotates(k) && !starts;
    T bulge[N];
    for (int r = 0; r < N; ++r) {
      bulge[r] =
          select(starts, start[r], k > 0 ? select(moves, h(k + r, k - 1), zero<T>()) : zero<T>());
    }
    const Eliminator<T, N> g(bulge);
    team.sync();

    if (k > 0 && team.leader()) {
      for (int r = 0; r < N; ++r) {
        h(k + r, k - 1) = select(moves, r == 0 ? g.head : zero<T>(), h(k + r, k - 1));
      }
    }
    TLE_UNROLL for (int j : team.share(k, n)) g.from_left(h.col(j).from(k));
    team.sync();
    TLE_UNROLL for (int i : team.share(0, k + N < n ? k + N + 1 : n))
        g.from_right(h.row(i).from(k));
    if (vectors) {
      TLE_UNROLL for (int i : team.share(0, n)) g.from_right(z.row(i).from(k));
    }
    team.sync();
  }
};

}  // namespace tle
