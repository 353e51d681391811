"""The inner problem: criteria, the dual solver, its derivatives and the convex hull."""
