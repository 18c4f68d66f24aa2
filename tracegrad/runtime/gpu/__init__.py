"""Runs the plans of the PTX back end."""
