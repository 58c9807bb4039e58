// Jacobi's method for a real symmetric matrix, with n / 2 rotations at a time (Golub and Van Loan,
// Matrix Computations, section 8.5) and the relative stopping rule of Demmel and Veselic.
//
// A member holds a column of the matrix and a row of the eigenvectors. Neighbours are rotated and
// change places, even pairs and odd pairs in turn, so every two columns meet once in n rounds and
// every index into the registers is a constant.
#pragma once

#include "algorithms/rotation.h"
#include "cuda/schemes/sorting.h"

namespace tle {

template <class Team, class R>
struct OddEvenJacobi {
  static constexpr int N = Team::size;
  static constexpr R eps = Limits<R>::ulp / 2;
  Team team;
  int n;
  R diagonal;  // the column's own entry, of which `column` keeps no account
  Line<R, N> column, vectors;

  TLE_FN bool is_coupled() {
    const R root = sqrt(abs(diagonal)), bound = eps * root;
    bool coupled = false;
    TLE_UNROLL for (int i = 0; i < N; ++i) {
      const R other = team.from(i, root);
      coupled |= abs(column[i]) > bound * other + Limits<R>::min;
    }
    return team.in_team(coupled);
  }

  // The pairs are (first, first + 1), (first + 2, first + 3) and so on. Unless the matrix is open,
  // nothing moves.
  template <int first>
  TLE_FN void round(bool open) {
    const bool leads = (team.rank & 1) == first;
    const int p = leads ? team.rank : team.rank - 1;
    const bool paired = open && p >= 0 && p + 1 < n;
    const int partner = !paired ? team.rank : leads ? p + 1 : p;

    R coupling = 0;
    const int cleared = paired ? p : -1;
    TLE_UNROLL for (int i = first; i + 1 < N; i += 2) {
      if (i == cleared) coupling = column[i + 1], column[i] = column[i + 1] = 0;
    }
    // The two copies of an entry differ by rounding, and both members must turn by one angle.
    coupling = team.from(leads ? team.rank : partner, coupling);
    const R theirs = team.from(partner, diagonal);
    const Scale<R> scale(max(max(abs(diagonal), abs(theirs)), abs(coupling)));
    const R a = (leads ? diagonal : theirs) * scale.down;
    const R b = (leads ? theirs : diagonal) * scale.down, x = coupling * scale.down;
    const JacobiRotation<R> g(a, b, x, x * coupling > eps * eps * abs(a * b) * scale.up);
    // The shift is tan(angle) times the coupling, whose scaled square may have underflowed.
    const R shift = coupling * (g.s / g.c);
    diagonal = leads ? theirs - shift : theirs + shift;

    // A further quarter turn exchanges the two.
    const R c = paired ? -g.s : R(1), s = paired ? g.c : R(0);
    Line<R, N> other = team.from(partner, column);
    TLE_UNROLL for (int i = 0; i < N; ++i) column[i] = c * column[i] + (leads ? s : -s) * other[i];
    TLE_UNROLL for (int i = first; i + 1 < N; i += 2) {
      const R cosine = team.from(i, c), sine = team.from(i, s);
      rotate(column[i], column[i + 1], cosine, sine);
      rotate(vectors[i], vectors[i + 1], cosine, sine);
    }
  }
};

// The eigenvalues of a, ascending, go to d and, if wanted, its eigenvectors to v. Its norm must be
// moderate (algorithms/prepare.h). Returns whether the iteration did not converge.
template <class Warp, int N, class R>
TLE_FN bool diagonalize_in_registers(Lockstep<Warp, N> team, Matrix<R> a, Vector<R> d, Matrix<R> v,
                                     bool vectors, int sweeps) {
  const int n = a.rows, own = team.rank;
  R diagonal = 0;
  if (own < n) diagonal = a(own, own), a(own, own) = 0;
  OddEvenJacobi<Lockstep<Warp, N>, R> jacobi{team, n, diagonal, Line<R, N>::row_of(a, own),
                                             Line<R, N>::unit(own)};
  bool open;
  TLE_ROLLED for (int sweep = 0;; ++sweep) {
    open = jacobi.is_coupled();
    if (!team.anywhere(open) || sweep == sweeps) break;
    TLE_ROLLED for (int rounds = 0; rounds < n; rounds += 2) {
      jacobi.template round<0>(open);
      jacobi.template round<1>(open);
    }
  }

  const int position = sorted_position(team, n, jacobi.diagonal);
  if (own < n) d[position] = jacobi.diagonal;
  const int length = vectors && own < n ? n : 0;
  TLE_UNROLL for (int j = 0; j < N; ++j) {
    const int target = team.from(j, position);
    if (j < length) v(own, target) = jacobi.vectors[j];
  }
  team.sync();
  return open;
}

}  // namespace tle
