"""Audit decisions or scores: impact tables, stratified analyses and monitoring over time."""
