"""Checks of a model against its data, run once before the first solve."""
