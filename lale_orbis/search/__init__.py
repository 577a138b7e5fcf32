"""Tunes the learner, the repair method and both repair levels with Hyperopt. Start at `estimator`."""
