"""What each op of TensorFlow Lite means, in a file for each family."""
