"""Small models under random combinations of features, beside PyTorch in float64."""
