"""The transforms that users call: trace, run a pass, hand over."""
