"""Turn scores into decisions: calibration, decision rules, and the selection of one candidate."""
