"""Measure fairness: counts by group, constraints, confidence intervals and the verdict."""
