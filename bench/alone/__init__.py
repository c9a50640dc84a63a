"""Measures Lockstep's features and limits, which have no peer."""
