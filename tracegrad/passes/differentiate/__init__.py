"""Derivatives of graphs. Forward mode is `linearize`, and reverse mode is `transpose` of the linear graph it gives.

Before those, `mask_branches` keeps the NaN of unselected branches away, with `mask_overwritten`, `branch_guards` and
`lanes`; and `tokens` keeps ranks in step. `totals` adds cotangents up for `transpose`. `custom_rules` makes users'
rules into those of `custom` nodes, once `linearity` has shown them to be linear.
"""
