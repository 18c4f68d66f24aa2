"""Convolutions that no library has claimed: a tiled matrix product that reads its windows where they lie."""
