"""Statistics of activations and parameters, taken through hooks."""
