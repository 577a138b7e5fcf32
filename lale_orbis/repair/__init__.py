"""ORBIS: repair class imbalance and bias by resizing or relabeling the intersections of groups and classes.

An intersection, or cell, is the set of rows with one group and one class. `sizes` solves for the new cell
sizes, and `plan` applies that to a table. `methods` has the registry of the methods that carry out a plan:
`smote` and `crossover` combine pairs of neighbors that `resampler` draws, and `relabel` needs fitted models.
Only `sampler` imports scikit-learn, and only a large cell loads Numba.
"""
