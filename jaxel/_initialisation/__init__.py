"""The search for feasible modes, and the errors that explain its failure."""
