"""Why a solver has stopped. From -1 to 4 these are the codes of SciPy's `least_squares`."""

RUNNING = -4
STUCK = -3  # no step makes progress, yet the point is not a solution
NOT_FINITE = -2  # at the start
BAD_INTERVAL = -1  # the bounds cross, or a bracket's ends have the same sign
EXHAUSTED = 0
GTOL, FTOL, XTOL = 1, 2, 3
BOTH = 4  # of the last two
AT_ROOT = 1
