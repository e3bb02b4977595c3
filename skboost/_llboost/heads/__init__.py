"""Models as old scores and features, and the way to write a perturbation back."""
