"""Simulated fleets and incidents."""
