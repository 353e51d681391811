"""Diagnostics from the theory of mis-specified and concentrating likelihoods."""
