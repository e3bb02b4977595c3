"""What a fit promises: each promise steers a solver, and checks the real model."""
