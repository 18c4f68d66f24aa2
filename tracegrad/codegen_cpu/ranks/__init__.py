"""The routines through which compiled code calls MPI, with no Python between."""
