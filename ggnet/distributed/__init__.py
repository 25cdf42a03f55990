"""The ranks of an MPI job: their exchanges, what they must agree on, and how their losses add up."""
