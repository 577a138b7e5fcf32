"""Attribute a learner's scores to the input columns by Shapley values, and turn those into reasons."""
