"""Training state: its storage, the gradients' reduction, the update and the weights' gather."""
