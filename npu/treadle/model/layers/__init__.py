"""One file for each kind of layer, which says all about itself: its weights, its state, its slices and its work."""
