"""The solvers, which take arrays, a link and constraints."""
