"""Using a trained model: modules, C libraries and generation."""
