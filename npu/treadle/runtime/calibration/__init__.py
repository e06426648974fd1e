"""Chooses int4 weights by what they will be multiplied with."""
