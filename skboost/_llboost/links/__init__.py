"""What scores mean: the loss, the price of drift, and what a decision is."""
