"""Lower bounds on robust accuracy: bound propagation, branch and bound, MILP, and randomised smoothing."""
