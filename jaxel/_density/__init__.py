"""A model as a log density over a flat vector, and its batched evaluation."""
