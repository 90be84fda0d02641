"""What differs by kind of model: request validation, training and scoring."""
