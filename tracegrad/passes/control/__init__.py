"""Optimises loops and branches, at any depth. These passes come after all differentiation.

Each gives back the very same graph when it has nothing to do.
"""
