"""What watches the training loop, all through one interface."""
