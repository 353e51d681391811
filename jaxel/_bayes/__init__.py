"""Posteriors: adaptation, chains, diagnostics, evidence and predictions."""
